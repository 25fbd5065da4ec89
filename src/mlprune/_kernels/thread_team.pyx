"""A thread team runs many parallel steps of a few microseconds each in one parallel region.

Starting a parallel region takes too long for such steps, so the members spin between steps.
Whether that is faster than one thread depends on the latency between cores and on the machine's
load, so the team times both modes, parallel and serial, and uses the faster one.
"""

from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree

from mlprune._kernels.runtime cimport STATIC_SCHEDULE, is_backing_off, read_clock, run_tasks

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define load_state(state) __atomic_load_n(state, __ATOMIC_ACQUIRE)
    #define store_state(state, value) __atomic_store_n(state, value, __ATOMIC_RELEASE)
    """
    int load_state(int* state)
    void store_state(int* state, int value)
    bint compare_and_swap "__sync_bool_compare_and_swap"(int* state, int expected, int desired)

# The states of a mailbox.
cdef enum:
    IDLE, PENDING, RUNNING, STOPPED

cdef enum:
    SPINS_PER_YIELD = 1 << 15
    INTERVALS_BEFORE_FIRST_PROBE = 6

cdef double COMPARISON_INTERVAL = 1e-3  # seconds between comparisons of the two modes
cdef double MAX_PROBE_OVERHEAD = 1.0 / 40  # the fraction of time lost by probing the slower mode
cdef double TIMING_DECAY = 0.8  # for each interval


cdef inline int wait_for_other_state(int* state, int first_value, int second_value) noexcept nogil:
    """Spin until `state` differs from both values, and return it."""
    cdef int value = load_state(state)
    cdef int spin_count = 0
    while value == first_value or value == second_value:
        spin_count = (spin_count + 1) % SPINS_PER_YIELD
        if spin_count == 0:
            sched_yield()
        value = load_state(state)
    return value


cdef class ThreadTeam:
    """This class coordinates at most `size` threads. Member 0 is the leader."""

    def __cinit__(self, int size):
        self.size = size
        self.is_parallel = True
        self.seconds_until_probe = INTERVALS_BEFORE_FIRST_PROBE * COMPARISON_INTERVAL
        self.mailboxes = <Mailbox*>PyMem_RawCalloc(size + 1, sizeof(Mailbox))
        if self.mailboxes == NULL:
            raise MemoryError

    def __dealloc__(self):
        PyMem_RawFree(self.mailboxes)

    cdef double run(self, LeaderTask task, void* context, int thread_count) noexcept nogil:
        """Run `task`, which may call `run_step`, and return its number of multiply-adds."""
        cdef int member
        cdef double start_time = read_clock()
        thread_count = 1 if is_backing_off() else min(thread_count, self.size)
        self.leader_task = task
        self.context = context
        self.member_count = thread_count if self.is_parallel else 1
        for member in range(self.member_count):
            self.mailboxes[member].state = IDLE
        run_tasks(run_member, <void*>self, self.member_count, self.member_count, STATIC_SCHEDULE)
        if thread_count > 1:
            self.update_mode(read_clock() - start_time)
        return self.multiply_adds

    cdef void run_leader(self) noexcept nogil:
        cdef int member
        self.multiply_adds = self.leader_task(self.context)
        for member in range(1, self.member_count):
            store_state(&self.mailboxes[member].state, STOPPED)

    cdef void run_step(self, MemberTask task) noexcept nogil:
        """Run `task` once for each member. The leader steals the tasks that have not started."""
        cdef int member
        self.member_task = task
        for member in range(1, self.member_count):
            store_state(&self.mailboxes[member].state, PENDING)
        task(self.context, 0, self.member_count)
        for member in range(1, self.member_count):
            self.run_pending_task(member)
        for member in range(1, self.member_count):
            wait_for_other_state(&self.mailboxes[member].state, RUNNING, RUNNING)

    cdef void run_pending_task(self, int member) noexcept nogil:
        """Run the task of `member`, unless another thread has claimed it."""
        cdef int* state = &self.mailboxes[member].state
        if load_state(state) == PENDING and compare_and_swap(state, PENDING, RUNNING):
            self.member_task(self.context, member, self.member_count)
            store_state(state, IDLE)

    cdef void update_mode(self, double seconds) noexcept nogil:
        """Record a run's duration, select the faster mode, and periodically probe the other."""
        cdef int mode = self.is_parallel
        cdef int other_mode = not self.is_parallel
        self.total_seconds[mode] += seconds
        self.total_multiply_adds[mode] += self.multiply_adds
        self.interval_seconds += seconds
        if self.total_multiply_adds[other_mode]:
            self.seconds_until_probe -= seconds
        else:
            self.seconds_until_probe -= min(seconds, COMPARISON_INTERVAL)
        if self.interval_seconds < COMPARISON_INTERVAL:
            return

        # The time that this mode has taken beyond the estimate for the other mode.
        cdef double excess_seconds = -self.total_seconds[mode]
        cdef double other_seconds_per_multiply_add
        if self.total_multiply_adds[other_mode]:
            other_seconds_per_multiply_add = (
                self.total_seconds[other_mode] / self.total_multiply_adds[other_mode])
            excess_seconds = (
                self.total_seconds[mode]
                - self.total_multiply_adds[mode] * other_seconds_per_multiply_add)
        if self.is_probing:
            self.seconds_until_probe = (
                max(abs(excess_seconds), COMPARISON_INTERVAL / 4) / MAX_PROBE_OVERHEAD)
        self.total_seconds[mode] *= TIMING_DECAY
        self.total_multiply_adds[mode] *= TIMING_DECAY
        self.interval_seconds = 0
        self.is_probing = self.seconds_until_probe < 0
        if self.is_probing:
            self.total_seconds[other_mode] = 0
            self.total_multiply_adds[other_mode] = 0
        if self.is_probing or excess_seconds > 0:
            self.is_parallel = other_mode


cdef void run_member(void* team, Py_ssize_t member, int thread_index) noexcept nogil:
    """Run one member of the team until the leader's task has ended.

    The leader is scheduled first, so this terminates even if OpenMP provides fewer threads than
    were requested.
    """
    cdef int* state = &(<ThreadTeam>team).mailboxes[member].state
    if member == 0:
        (<ThreadTeam>team).run_leader()
        return
    while wait_for_other_state(state, IDLE, RUNNING) != STOPPED:
        (<ThreadTeam>team).run_pending_task(<int>member)
