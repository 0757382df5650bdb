// RUN: memopt-opt %s --memopt-derive-entries --memopt-differentiate-loss --memopt-chunk-layers=rows=4 | FileCheck %s

// 4 does not divide the 6 rows, and 3 does. The wide values never exist whole:
// the second loop makes them again, and sums both weights' gradients. The sum
// over the rows is what keeps the two loops apart.
// CHECK-LABEL: graph.entry @train
// CHECK-NOT: tensor<6x16xf32>
// CHECK: graph.loop over rows {{.*}} {count = 3 : i64, sums = 0 : i64}
// CHECK: graph.map gelu {{.*}} -> tensor<2x16xf32>
// CHECK-NOT: tensor<6x16xf32>
// CHECK: graph.loop over rows {{.*}} {count = 3 : i64, sums = 2 : i64}
// CHECK: graph.map gelu {{.*}} -> tensor<2x16xf32>
// CHECK-NOT: tensor<6x16xf32>
// CHECK-LABEL: graph.entry @evaluate
graph.variable trained @up : tensor<4x16xf32>
graph.variable trained @down : tensor<16x4xf32>
graph.entry @main {
  %x = graph.input "x" : tensor<6x4xf32>
  %up = graph.read @up : tensor<4x16xf32>
  %down = graph.read @down : tensor<16x4xf32>
  %wide = graph.matmul %x, %up : (tensor<6x4xf32>, tensor<4x16xf32>) -> tensor<6x16xf32>
  %gated = graph.map gelu %wide : (tensor<6x16xf32>) -> tensor<6x16xf32>
  %y = graph.matmul %gated, %down : (tensor<6x16xf32>, tensor<16x4xf32>) -> tensor<6x4xf32>
  %sum = graph.reduce sum %y : (tensor<6x4xf32>) -> tensor<1x1xf32>
  %loss = graph.map sin %sum : (tensor<1x1xf32>) -> tensor<1x1xf32>
  graph.output "loss" %loss : tensor<1x1xf32>
}
