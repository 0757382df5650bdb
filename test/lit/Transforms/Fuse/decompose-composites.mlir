// RUN: memopt-opt %s --memopt-derive-entries --memopt-differentiate-loss --memopt-add-optimizer="optimizer=sgd clip=false" --memopt-decompose-composites | FileCheck %s

// The gradient takes the long rows' maximum and sum from the loss, and computes
// its exponentials again. Short rows stay in registers, so it repeats theirs.
// CHECK-LABEL: graph.entry @train
// CHECK: graph.reduce max {{.*}} (tensor<256x10000xf32>)
// CHECK: graph.map exp {{.*}}256x10000
// CHECK: graph.reduce max {{.*}} (tensor<256x100xf32>)
// CHECK: graph.reduce max {{.*}} (tensor<256x100xf32>)
// CHECK-NOT: graph.reduce {{.*}} (tensor<256x10000xf32>)
// CHECK: graph.map exp {{.*}}256x10000
// CHECK-NOT: graph.reduce {{.*}} (tensor<256x10000xf32>)
// CHECK-LABEL: graph.entry @evaluate
graph.variable trained @long : tensor<256x10000xf32>
graph.variable trained @short : tensor<256x100xf32>
graph.entry @main {
  %labels = graph.input "labels" : tensor<256xi64>
  %long = graph.read @long : tensor<256x10000xf32>
  %short = graph.read @short : tensor<256x100xf32>
  %first = graph.cross_entropy %long, %labels {ignored = -100} : (tensor<256x10000xf32>, tensor<256xi64>) -> tensor<256xf32>
  %second = graph.cross_entropy %short, %labels {ignored = -100} : (tensor<256x100xf32>, tensor<256xi64>) -> tensor<256xf32>
  %both = graph.map add %first, %second : (tensor<256xf32>, tensor<256xf32>) -> tensor<256xf32>
  %sum = graph.reduce sum %both : (tensor<256xf32>) -> tensor<1xf32>
  %loss = graph.reshape %sum : (tensor<1xf32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}
