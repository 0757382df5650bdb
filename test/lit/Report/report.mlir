// RUN: memopt-opt %s --target=cpu --optimizer=sgd --budget=1MiB --report=%t.json 2>&1 | FileCheck %s
// RUN: FileCheck %s --check-prefix=JSON < %t.json
// RUN: not memopt-opt %s --target=cpu --budget=100KiB 2>&1 | FileCheck %s --check-prefix=SMALL
// RUN: not memopt-opt %s --budget=1GiB --memopt-fuse-regions 2>&1 | FileCheck %s --check-prefix=BOTH

// BOTH: give them or name passes, not both

// The weight and its gradient take 64 KiB each. Scalars made from variables
// alone also count as weights.
// CHECK: memory at the peak, planned for cpu
// CHECK-NEXT: weights 64.25 KiB
// CHECK-NEXT: gradients 64.00 KiB
// CHECK: peak {{.*}} of a budget of 1.00 MiB

// JSON: "budget_bytes": 1048576
// JSON: "gradients": 65536

// SMALL: error: does not fit in 100.00 KiB; the smallest plan needs 2{{.*}} KiB (--budget=2
// SMALL-NEXT: note: it has {{.*}} optimizer 1{{.*}} KiB
// SMALL-NEXT: note: --optimizer=adamw8bit would need 1{{.*}} KiB (--budget=1
graph.variable trained @w : tensor<128x128xf32>
graph.entry @main {
  %x = graph.input "x" : tensor<1x128xf32>
  %w = graph.read @w : tensor<128x128xf32>
  %y = graph.matmul %x, %w : (tensor<1x128xf32>, tensor<128x128xf32>) -> tensor<1x128xf32>
  %loss = graph.reduce sum %y : (tensor<1x128xf32>) -> tensor<1x1xf32>
  graph.output "loss" %loss : tensor<1x1xf32>
}
