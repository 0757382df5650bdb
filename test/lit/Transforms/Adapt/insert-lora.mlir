// RUN: memopt-opt %s --memopt-find-layers --memopt-insert-lora="rank=2 alpha=4" | FileCheck %s
// RUN: memopt-opt %s --memopt-find-layers --memopt-insert-lora="rank=2 alpha=4" --memopt-raise-composites | FileCheck %s --check-prefix=RAISED
// RUN: memopt-opt %s --memopt-find-layers --memopt-insert-lora="rank=2" --memopt-quantize-weights=double-quant=false | FileCheck %s --check-prefix=NF4
// RUN: not memopt-opt %s --memopt-find-layers --memopt-insert-lora=targets=key 2>&1 | FileCheck %s --check-prefix=WRONG

// CHECK: graph.variable frozen @blocks.0.query.weight : tensor<10x13xf32> layer linear
// CHECK: graph.variable frozen @head.weight : tensor<10x3xf32> layer head {transposed}
// CHECK: graph.variable trained @blocks.0.query.lora_A.weight : tensor<2x13xf32>
// CHECK: graph.variable trained @blocks.0.query.lora_B.weight : tensor<10x2xf32>
// CHECK: graph.adapter "blocks.0.query"
// CHECK-SAME: scale = 2.0
// CHECK-NOT: graph.adapter

// The scale moves to the thin side, and the adapter's product becomes an addend.
// RAISED: graph.map mul {{.*}} -> tensor<4x2xf32>
// RAISED: %[[THIN:.*]] = graph.matmul {{.*}} (tensor<4x2xf32>, tensor<2x10xf32>)
// RAISED: graph.matmul %{{.*}}, %{{.*}}, %[[THIN]]
// RAISED-NOT: graph.map add

// 65 bytes of codes and 3 scales, each padded to 16, and a book of 64.
// NF4: graph.variable frozen @blocks.0.query.weight : tensor<160xui8> layer linear as nf4_wide_scales
// NF4: graph.variable frozen @head.weight : tensor<10x3xf32>
// NF4: graph.dequantize nf4_wide_scales {{.*}} -> tensor<10x13xf32>

// WRONG: the LoRA target 'key' matches no linear layer; their names end in head, query
graph.variable trained @blocks.0.query.weight : tensor<10x13xf32>
graph.variable trained @head.weight : tensor<10x3xf32>
graph.entry @main {
  %x = graph.input "x" : tensor<4x13xf32>
  %query = graph.read @blocks.0.query.weight : tensor<10x13xf32>
  %head = graph.read @head.weight : tensor<10x3xf32>
  %turned = graph.transpose %query {permutation = array<i64: 1, 0>} : (tensor<10x13xf32>) -> tensor<13x10xf32>
  %hidden = graph.matmul %x, %turned : (tensor<4x13xf32>, tensor<13x10xf32>) -> tensor<4x10xf32>
  %logits = graph.matmul %hidden, %head : (tensor<4x10xf32>, tensor<10x3xf32>) -> tensor<4x3xf32>
  graph.output "logits" %logits : tensor<4x3xf32>
}
