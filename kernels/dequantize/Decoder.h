#ifndef MEMOPT_KERNELS_DEQUANTIZE_DECODER_H
#define MEMOPT_KERNELS_DEQUANTIZE_DECODER_H

#include "format/Quantization.h"
#include "kernels/CudaSource.h"

namespace memopt::codegen {

/// Adds the `Decoder` of Decode.cu for one matrix. Its other names lie in the
/// namespace `encoded`.
void defineDecoder(CudaSource &source, const QuantizedLayout &layout);

} // namespace memopt::codegen

#endif
