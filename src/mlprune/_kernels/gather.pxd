cdef const Py_ssize_t* validate_indices(str name, indices, Py_ssize_t size) except? NULL
