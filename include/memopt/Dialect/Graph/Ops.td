include "memopt/Dialect/Graph/Base.td"

// The build lists each *Ops.td of this folder there.
include "memopt/Dialect/Graph/Families.td"
