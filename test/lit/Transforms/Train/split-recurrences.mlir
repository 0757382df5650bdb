// RUN: memopt-opt %s --memopt-split-recurrences=parts=4 | FileCheck %s

// Three is the most parts, up to four, that divide a batch of six. They share
// the weights, and their reserves are not joined.
// CHECK: %[[W:.*]] = graph.input "w"
// CHECK-COUNT-3: graph.recurrence tanh %{{.*}}, %[[W]], {{.*}} -> (tensor<5x2x3xf32>, tensor<2x15xf32>)
// CHECK-NEXT: graph.concat {{.*}} {axis = 1 : i64}
// CHECK-NEXT: graph.output
graph.entry @main {
  %x = graph.input "x" : tensor<5x6x4xf32>
  %w = graph.input "w" : tensor<27xf32>
  %h = graph.input "h" : tensor<1x6x3xf32>
  %y, %reserve = graph.recurrence tanh %x, %w, %h
      : (tensor<5x6x4xf32>, tensor<27xf32>, tensor<1x6x3xf32>) -> (tensor<5x6x3xf32>, tensor<6x15xf32>)
  graph.output "y" %y : tensor<5x6x3xf32>
}
