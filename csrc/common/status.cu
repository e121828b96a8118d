// Turns the status that a launcher returned into text, for Rust's error messages.
#include <cuda_runtime.h>

#include "abi/tensors.h"

const char* pk_error_string(int status) { return cudaGetErrorString(static_cast<cudaError_t>(status)); }
