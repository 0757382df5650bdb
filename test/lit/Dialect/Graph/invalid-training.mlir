// RUN: memopt-opt %s --split-input-file --verify-diagnostics

graph.entry @main {
  %x = graph.input "x" : tensor<2xi64>
  // expected-error @+1 {{needs floats of its own type}}
  %tap = graph.tap %x {id = 0} : (tensor<2xi64>) -> tensor<2xi64>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2xf32>
  // expected-error @+1 {{needs a tap of its own shape}}
  %given = graph.cotangent %x : (tensor<2xf32>) -> tensor<2xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2xf32>
  %y = graph.input "y" : tensor<3xf32>
  // expected-error @+1 {{needs a gradient of its source's shape}}
  graph.custom_gradient %x, %y : tensor<2xf32>, tensor<3xf32>
}

// -----

!x = tensor<2xf32>
graph.entry @main {
  %x = graph.input "x" : !x
  %tap = graph.tap %x {id = 0} : (!x) -> !x
  // expected-error @+1 {{needs taps that list its source}}
  graph.custom_gradient %x, %x, %tap : !x, !x, !x
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2xf32>
  %y = graph.input "y" : tensor<3xf32>
  // expected-error @+1 {{needs operands of its own type}}
  %z = graph.by_mode %x, %y : (tensor<2xf32>, tensor<3xf32>) -> tensor<2xf32>
}
