// RUN: memopt-opt %s --memopt-derive-entries --memopt-flatten-logits=rows=8 --memopt-differentiate-loss --memopt-chunk-logits=rows=8 -o %t
// RUN: FileCheck %s < %t
// RUN: memopt-opt %t --memopt-add-optimizer --memopt-decompose-composites --memopt-resolve-layouts | FileCheck %s --check-prefix=SUMMED

// The head's gradient is summed in place, by its product.
// SUMMED: graph.matmul %{{[0-9]+}}, %{{[0-9]+}}, %arg{{.*}} -> tensor<4x100xf32>

// 23 rows are padded to three chunks of 8. One loop holds the logits, the loss
// and both gradients, and sums the head's.
// CHECK-LABEL: graph.entry @train
// CHECK-NOT: x100xf32>) -> tensor<2{{.}}x100
// CHECK: graph.loop over logits {{.*}} {count = 3 : i64, sums = 1 : i64}
// CHECK: graph.matmul {{.*}} -> tensor<8x100xf32>
// CHECK: graph.cross_entropy
// CHECK: graph.matmul {{.*}} -> tensor<8x4xf32>
// CHECK: graph.matmul {{.*}} -> tensor<4x100xf32>
// CHECK: graph.next
// CHECK-NOT: graph.loop

// CHECK-LABEL: graph.entry @evaluate
// CHECK-LABEL: graph.entry @predict
// CHECK: graph.emit {{.*}} : tensor<8x100xf32>
// CHECK: graph.stream "logits" : tensor<23x100xf32>
graph.variable trained @hidden : tensor<23x4xf32>
graph.variable trained @head : tensor<4x100xf32>
graph.entry @main {
  %labels = graph.input "labels" : tensor<23xi64>
  %hidden = graph.read @hidden : tensor<23x4xf32>
  %head = graph.read @head : tensor<4x100xf32>
  %logits = graph.matmul %hidden, %head : (tensor<23x4xf32>, tensor<4x100xf32>) -> tensor<23x100xf32>
  %losses = graph.cross_entropy %logits, %labels {ignored = -100} : (tensor<23x100xf32>, tensor<23xi64>) -> tensor<23xf32>
  %loss = graph.reduce sum %losses : (tensor<23xf32>) -> tensor<1xf32>
  graph.output "loss" %loss : tensor<1xf32>
  graph.output "logits" %logits : tensor<23x100xf32>
}
