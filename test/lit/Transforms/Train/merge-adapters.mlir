// RUN: memopt-opt %s --memopt-merge-adapters | FileCheck %s

!w = tensor<64x64xbf16>
!x = tensor<8x64xbf16>
!thin = tensor<8x4xbf16>
graph.variable frozen @up : tensor<64x4xbf16>
graph.variable frozen @down : tensor<4x64xbf16>
graph.variable frozen @w : tensor<4352xui8> as int8 {matrix = array<i64: 64, 64>}
graph.entry @main {
  %x = graph.input "x" : !x
  %other = graph.input "other" : !x
  %up = graph.read @up : tensor<64x4xbf16>
  %down = graph.read @down : tensor<4x64xbf16>
  %codes = graph.read @w : tensor<4352xui8>
  %w = graph.dequantize int8 %codes : (tensor<4352xui8>) -> !w
  %two = graph.constant dense<2.0> : tensor<8x4xf32>

  // CHECK: %[[MERGED:.*]] = graph.dequantize int8 %{{.*}}, %{{.*}}, %{{.*}} {scale = 2.0
  // CHECK-NEXT: graph.matmul %{{[a-z0-9]*}}, %[[MERGED]] :
  %thin = graph.matmul %x, %up : (!x, tensor<64x4xbf16>) -> !thin
  %scaled = graph.map mul %thin, %two : (!thin, tensor<8x4xf32>) -> !thin
  %change = graph.matmul %scaled, %down : (!thin, tensor<4x64xbf16>) -> !x
  %y = graph.matmul %x, %w, %change : (!x, !w, !x) -> !x

  // An adapter with dropout has another input than its layer.
  // CHECK-COUNT-2: graph.matmul
  // CHECK-NEXT: graph.matmul %{{.*}}, %{{.*}}, %{{.*}} :
  %own = graph.matmul %other, %up : (!x, tensor<64x4xbf16>) -> !thin
  %added = graph.matmul %own, %down : (!thin, tensor<4x64xbf16>) -> !x
  %z = graph.matmul %x, %w, %added : (!x, !w, !x) -> !x
  graph.output "y" %y : !x
  graph.output "z" %z : !x
}
