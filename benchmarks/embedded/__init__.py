"""Compare quantized C on an emulated Cortex-M0 with the floating-point model and emlearn."""
