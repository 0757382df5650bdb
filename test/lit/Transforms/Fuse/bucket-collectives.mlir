// RUN: memopt-opt %s --memopt-bucket-collectives | FileCheck %s

// The large sum starts at once and alone. The two small ones share a launch,
// which a reader would otherwise have ended after the first.
// CHECK: %[[LARGE:.*]] = graph.cumsum
// CHECK-NEXT: graph.all_reduce %[[LARGE]] :
// CHECK-NEXT: %[[FIRST:.*]] = graph.cumsum
// CHECK-NEXT: %[[SECOND:.*]] = graph.cumsum
// CHECK-NEXT: graph.all_reduce %[[FIRST]], %[[SECOND]] :
module attributes {memopt.ranks = 2} {
  graph.entry @train {
    %x = graph.input "x" : tensor<4096xf32>
    %y = graph.input "y" : tensor<4xf32>
    %large = graph.cumsum %x : (tensor<4096xf32>) -> tensor<4096xf32>
    %first = graph.cumsum %y : (tensor<4xf32>) -> tensor<4xf32>
    %second = graph.cumsum %first : (tensor<4xf32>) -> tensor<4xf32>
    %a = graph.all_reduce %large : (tensor<4096xf32>) -> tensor<4096xf32>
    %b = graph.all_reduce %first : (tensor<4xf32>) -> tensor<4xf32>
    %c = graph.all_reduce %second : (tensor<4xf32>) -> tensor<4xf32>
    graph.output "a" %a : tensor<4096xf32>
    graph.output "b" %b : tensor<4xf32>
    graph.output "c" %c : tensor<4xf32>
  }
}
