// RUN: memopt-opt %s --memopt-differentiate-loss --memopt-sink-dequantize | FileCheck %s

// The backward product expands the weight again, and the first copy is not kept.
// CHECK: %[[FIRST:.*]] = graph.dequantize
// CHECK-NEXT: graph.matmul %{{.*}}, %[[FIRST]]
// CHECK: graph.output
// CHECK: %[[SECOND:.*]] = graph.dequantize
// CHECK-NEXT: %[[TURNED:.*]] = graph.transpose %[[SECOND]]
// CHECK-NEXT: graph.matmul %{{.*}}, %[[TURNED]]
!m = tensor<4x4xf32>
graph.variable trained @x : !m
graph.variable frozen @w : tensor<32xui8> as int8 {matrix = array<i64: 4, 4>}
graph.entry @train {
  %x = graph.read @x : !m
  %codes = graph.read @w : tensor<32xui8>
  %w = graph.dequantize int8 %codes : (tensor<32xui8>) -> !m
  %y = graph.matmul %x, %w : (!m, !m) -> !m
  %sum = graph.reduce sum %y : (!m) -> tensor<1x1xf32>
  %loss = graph.reshape %sum : (tensor<1x1xf32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}
