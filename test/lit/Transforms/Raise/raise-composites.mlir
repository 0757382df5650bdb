// RUN: memopt-opt %s --memopt-raise-composites | FileCheck %s

!x = tensor<2x4xf32>
!row = tensor<2x1xf32>

// CHECK-LABEL: @rms_norm
// CHECK-NOT: graph.reduce
// CHECK: %[[SCALE:.*]] = graph.broadcast
// CHECK: graph.layer_norm %{{.*}}, %[[SCALE]], %{{.*}} {epsilon = 2.500000e-01 : f64, rms}
// CHECK-NEXT: graph.output
graph.entry @rms_norm {
  %x = graph.input "x" : !x
  %w = graph.input "w" : tensor<1x4xf32>
  %four = graph.constant dense<4.0> : !row
  %epsilon = graph.constant dense<0.25> : !row
  %squares = graph.map mul %x, %x : (!x, !x) -> !x
  %sum = graph.reduce sum %squares : (!x) -> !row
  %mean = graph.map div %sum, %four : (!row, !row) -> !row
  %padded = graph.map add %mean, %epsilon : (!row, !row) -> !row
  %root = graph.map sqrt %padded : (!row) -> !row
  %spread = graph.broadcast %root : (!row) -> !x
  %normal = graph.map div %x, %spread : (!x, !x) -> !x
  %scale = graph.broadcast %w : (tensor<1x4xf32>) -> !x
  %y = graph.map mul %scale, %normal : (!x, !x) -> !x
  graph.output "y" %y : !x
}

// The first is GELU. The second has another constant, and stays as it is.
// CHECK-LABEL: @activations
// CHECK: %[[GELU:.*]] = graph.map gelu
// CHECK-NEXT: graph.output "gelu" %[[GELU]]
// CHECK-NEXT: %[[OTHER:.*]] = graph.map mul
// CHECK-NEXT: graph.output "other" %[[OTHER]]
graph.entry @activations {
  %x = graph.input "x" : !x
  %root = graph.constant dense<1.41421354> : !x
  %one = graph.constant dense<1.0> : !x
  %half = graph.constant dense<0.5> : !x
  %nearly = graph.constant dense<0.5001> : !x
  %a = graph.map div %x, %root : (!x, !x) -> !x
  %b = graph.map erf %a : (!x) -> !x
  %c = graph.map add %b, %one : (!x, !x) -> !x
  %d = graph.map mul %x, %c : (!x, !x) -> !x
  %gelu = graph.map mul %d, %half : (!x, !x) -> !x
  graph.output "gelu" %gelu : !x
  %other = graph.map mul %d, %nearly : (!x, !x) -> !x
  graph.output "other" %other : !x
}

// CHECK-LABEL: @bias
// CHECK: graph.matmul {{.*}} : (tensor<2x4xf32>, tensor<4x4xf32>, tensor<4xf32>)
// CHECK-NEXT: graph.output
graph.entry @bias {
  %x = graph.input "x" : !x
  %w = graph.input "w" : tensor<4x4xf32>
  %b = graph.input "b" : tensor<1x4xf32>
  %product = graph.matmul %x, %w : (!x, tensor<4x4xf32>) -> !x
  %spread = graph.broadcast %b : (tensor<1x4xf32>) -> !x
  %y = graph.map add %spread, %product : (!x, !x) -> !x
  graph.output "y" %y : !x
}
