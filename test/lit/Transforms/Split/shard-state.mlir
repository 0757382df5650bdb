// RUN: memopt-opt %s --gpus=2 --sharding=replicated --memopt-prepare-step | FileCheck %s --check-prefix=REPLICATED
// RUN: memopt-opt %s --gpus=2 --sharding=optimizer --memopt-prepare-step | FileCheck %s --check-prefix=OPTIMIZER
// RUN: memopt-opt %s --gpus=2 --sharding=parameters --precision=bf16 --memopt-prepare-step | FileCheck %s --check-prefix=PARAMETERS

// REPLICATED: @"optimizer/exp_avg/w" : tensor<32x32xf32>
// REPLICATED: graph.all_reduce {{.*}}tensor<32x32xf32>

// A rank updates its half, and the halves are gathered straight into the weight.
// OPTIMIZER: trained @w : tensor<32x32xf32>
// OPTIMIZER: @"optimizer/exp_avg/w" : tensor<512xf32> {whole = array<i64: 32, 32>}
// OPTIMIZER: graph.reduce_scatter {{.*}} -> tensor<512xf32>
// OPTIMIZER: %[[NEW:.*]] = graph.all_gather {{.*}} -> tensor<32x32xf32>
// OPTIMIZER: graph.assign @w, %[[NEW]]

// The half is rounded before it travels, and gradients are summed in f32.
// PARAMETERS: trained @w : tensor<512xf32> {{.*}}whole = array<i64: 32, 32>}
// PARAMETERS: graph.all_gather {{.*}} (tensor<512xbf16>) -> tensor<32x32xbf16>
// PARAMETERS: graph.matmul {{.*}} -> tensor<32x32xf32>
// PARAMETERS: graph.reduce_scatter
// PARAMETERS-NOT: graph.all_gather
// PARAMETERS: graph.entry @evaluate
graph.variable trained @w : tensor<32x32xf32>
graph.entry @main {
  %x = graph.input "x" : tensor<8x32xf32>
  %w = graph.read @w : tensor<32x32xf32>
  %y = graph.matmul %x, %w : (tensor<8x32xf32>, tensor<32x32xf32>) -> tensor<8x32xf32>
  %loss = graph.reduce sum %y : (tensor<8x32xf32>) -> tensor<1x1xf32>
  graph.output "loss" %loss : tensor<1x1xf32>
}
