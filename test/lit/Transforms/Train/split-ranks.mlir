// RUN: memopt-opt %s --memopt-derive-entries --memopt-split-ranks=count=2 | FileCheck %s
// RUN: not memopt-opt %s --memopt-derive-entries --memopt-split-ranks=count=3 2>&1 | FileCheck %s --check-prefix=ODD

// ODD: a batch of 8 cannot be split over 3 GPUs

// A rank takes four rows, and its share of the indices that decide dropout. Only
// the sum over the batch crosses between ranks.
// CHECK: memopt.ranks = 2 : i64, memopt.split_outputs = ["logits"]
// CHECK-LABEL: graph.entry @train
// CHECK: graph.input "x" : tensor<4x3xf32>
// CHECK-NOT: graph.all_gather
// CHECK: graph.share {{.*}} (tensor<8x5xi64>) -> tensor<4x5xi64>
// CHECK: %[[TERM:.*]] = graph.reduce sum {{.*}} (tensor<4x5xf32>)
// CHECK-NEXT: graph.all_reduce %[[TERM]]
// CHECK-LABEL: graph.entry @predict
// CHECK: graph.output "logits" {{.*}} tensor<4x5xf32>
graph.variable trained @w : tensor<3x5xf32>
graph.entry @main {
  %x = graph.input "x" : tensor<8x3xf32>
  %w = graph.read @w : tensor<3x5xf32>
  %logits = graph.matmul %x, %w : (tensor<8x3xf32>, tensor<3x5xf32>) -> tensor<8x5xf32>
  %index = graph.iota : tensor<8x5xi64>
  %kept = graph.dropout %logits, %index {ratio = 0.5, stream = 0} : (tensor<8x5xf32>, tensor<8x5xi64>) -> tensor<8x5xf32>
  %loss = graph.reduce sum %kept : (tensor<8x5xf32>) -> tensor<1x1xf32>
  graph.output "loss" %loss : tensor<1x1xf32>
  graph.output "logits" %logits : tensor<8x5xf32>
}
