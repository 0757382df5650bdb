// RUN: memopt-opt %s --memopt-resolve-layouts | FileCheck %s

// A product reads a transposed matrix in place. It cannot read one whose rows
// merge axes that are apart in memory, so that one is copied.
// CHECK: %[[MERGED:.*]] = graph.reshape
// CHECK-NEXT: %[[FLIPPED:.*]] = graph.transpose
// CHECK-NEXT: %[[COPY:.*]] = graph.map copy %[[MERGED]]
// CHECK-NEXT: graph.matmul %[[COPY]], %[[FLIPPED]]
graph.entry @main {
  %x = graph.input "x" : tensor<2x3x4xf32>
  %w = graph.input "w" : tensor<5x4xf32>
  %a = graph.transpose %x {permutation = array<i64: 1, 0, 2>} : (tensor<2x3x4xf32>) -> tensor<3x2x4xf32>
  %b = graph.reshape %a : (tensor<3x2x4xf32>) -> tensor<6x4xf32>
  %t = graph.transpose %w {permutation = array<i64: 1, 0>} : (tensor<5x4xf32>) -> tensor<4x5xf32>
  %y = graph.matmul %b, %t : (tensor<6x4xf32>, tensor<4x5xf32>) -> tensor<6x5xf32>
  graph.output "y" %y : tensor<6x5xf32>
}

// No strides give rows 3 to 5 of the merged axes. Only the labels are copied,
// and not their repetition for each class.
// CHECK-LABEL: @repeated
// CHECK: graph.map copy {{.*}} -> tensor<8x1xi64>
// CHECK-NOT: graph.map copy {{.*}} -> tensor<8x100xi64>
graph.entry @repeated {
  %x = graph.input "x" : tensor<2x5xi64>
  %shifted = graph.slice %x {axis = 1, start = 1} : (tensor<2x5xi64>) -> tensor<2x4xi64>
  %flat = graph.reshape %shifted : (tensor<2x4xi64>) -> tensor<8x1xi64>
  %wide = graph.broadcast %flat : (tensor<8x1xi64>) -> tensor<8x100xi64>
  %y = graph.slice %wide {axis = 0, start = 3} : (tensor<8x100xi64>) -> tensor<3x100xi64>
  graph.output "y" %y : tensor<3x100xi64>
}
