// RUN: memopt-opt %s --memopt-derive-entries --memopt-differentiate-loss -o %t
// RUN: FileCheck %s --implicit-check-not=graph.tap --implicit-check-not=graph.custom_gradient < %t
// RUN: memopt-opt %t --memopt-decompose-composites --memopt-delay-assignments | FileCheck %s --check-prefix=DELAYED

// No gradient passes the stop, so the teacher has none.
// CHECK: graph.variable frozen @teacher
// CHECK-LABEL: @train
// The rule, a negation, is built again where the tap's cotangent is known.
// CHECK: graph.map neg
// CHECK: graph.gradient @student
// CHECK-LABEL: @evaluate
// CHECK-NOT: graph.assign

// The student's gradient reads the buffer as it was in the forward pass.
// DELAYED: %[[OLD:.*]] = graph.read @scale
// DELAYED: graph.map mul {{.*}}%[[OLD]]
// DELAYED: graph.map mul {{.*}}%[[OLD]]
// DELAYED: graph.assign @scale
// DELAYED-LABEL: @evaluate
!x = tensor<f32>
graph.variable trained @student : !x
graph.variable trained @teacher : !x
graph.variable buffer @scale : !x
graph.entry @main {
  %x = graph.input "x" : !x
  %student = graph.read @student : !x
  %teacher = graph.read @teacher : !x
  %scale = graph.read @scale : !x
  %next = graph.map add %scale, %x : (!x, !x) -> !x
  %h = graph.map mul %student, %scale : (!x, !x) -> !x
  graph.assign @scale, %next : !x
  %tap = graph.tap %h, %h {id = 0} : (!x, !x) -> !x
  %given = graph.cotangent %tap : (!x) -> !x
  %reversed = graph.map neg %given : (!x) -> !x
  graph.custom_gradient %h, %reversed, %tap : !x, !x, !x
  %target = graph.map stop_gradient %teacher : (!x) -> !x
  %loss = graph.map mul %tap, %target : (!x, !x) -> !x
  graph.output "loss" %loss : !x
}
