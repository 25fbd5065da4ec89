from mlprune._kernels.layers cimport Net, Workspace
from mlprune._kernels.tile cimport TileRow

cpdef enum LossKind:
    SQUARED  # half the squared error, for any output activation except softmax
    LOG_LOSS  # the cross-entropy of logistic or softmax outputs
    TWEEDIE  # half the deviance, where an output is the logarithm of the mean
    PINBALL

cdef struct LossFunction:
    LossKind kind
    double power  # of TWEEDIE
    const double* quantiles  # of PINBALL, for each output

cdef class Loss:
    cdef LossFunction function
    cdef object quantiles

    cdef const LossFunction* bind(self, const Net* net) except NULL

cdef double compute_tweedie_curvature(double power, double output) noexcept nogil
cdef void compute_losses(
    const Net* net, Workspace* workspace, const LossFunction* loss, const TileRow* targets,
    const TileRow* weights,
) noexcept nogil
