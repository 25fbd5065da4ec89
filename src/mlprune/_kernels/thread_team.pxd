# The part of a parallel step that belongs to one member of the team.
ctypedef void (*MemberTask)(void* context, int member, int member_count) noexcept nogil
# A sequence of steps that the leader runs. It returns its number of multiply-adds.
ctypedef double (*LeaderTask)(void* context) noexcept nogil

cdef struct Mailbox:
    int state
    char padding[124]  # against false sharing: processors fetch cache lines in pairs

cdef class ThreadTeam:
    cdef readonly int size
    cdef int member_count
    cdef Mailbox* mailboxes
    cdef MemberTask member_task
    cdef LeaderTask leader_task
    cdef void* context
    cdef double multiply_adds  # of the last leader task

    # Exponentially decayed totals for each mode, indexed by `is_parallel`.
    cdef double total_seconds[2]
    cdef double total_multiply_adds[2]
    cdef bint is_parallel
    cdef bint is_probing
    cdef double interval_seconds
    cdef double seconds_until_probe

    cdef double run(self, LeaderTask task, void* context, int thread_count) noexcept nogil
    cdef void run_step(self, MemberTask task) noexcept nogil
    cdef void update_mode(self, double seconds) noexcept nogil
    cdef void run_leader(self) noexcept nogil
    cdef void run_pending_task(self, int member) noexcept nogil
