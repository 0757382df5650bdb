file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     Dialect/Graph/?*Ops.td)
list(TRANSFORM families REPLACE "(.+)" "include \"memopt/\\1\"\n")
list(JOIN families "" lines)
file(CONFIGURE OUTPUT Dialect/Graph/Families.td CONTENT "${lines}")

foreach(dialect Graph Exec)
  string(TOLOWER ${dialect} name)
  set(folder Dialect/${dialect})
  memopt_tablegen(${folder}/Ops.td ${folder}/Dialect.h.inc
                  -gen-dialect-decls -dialect=${name})
  memopt_tablegen(${folder}/Ops.td ${folder}/Dialect.cpp.inc
                  -gen-dialect-defs -dialect=${name})
  memopt_tablegen(${folder}/Ops.td ${folder}/Ops.h.inc -gen-op-decls)
  memopt_tablegen(${folder}/Ops.td ${folder}/Ops.cpp.inc -gen-op-defs)
endforeach()

set(folder Dialect/Graph)
memopt_tablegen(${folder}/Ops.td ${folder}/Enums.h.inc -gen-enum-decls)
memopt_tablegen(${folder}/Ops.td ${folder}/Enums.cpp.inc -gen-enum-defs)
memopt_tablegen(${folder}/Ops.td ${folder}/Attributes.h.inc -gen-attrdef-decls
                -attrdefs-dialect=graph)
memopt_tablegen(${folder}/Ops.td ${folder}/Attributes.cpp.inc -gen-attrdef-defs
                -attrdefs-dialect=graph)
memopt_tablegen(${folder}/Interfaces.td ${folder}/Interfaces.h.inc
                -gen-op-interface-decls)
memopt_tablegen(${folder}/Interfaces.td ${folder}/Interfaces.cpp.inc
                -gen-op-interface-defs)

memopt_tablegen(Transforms/Passes.td Transforms/Passes.h.inc
                -gen-pass-decls -name=Memopt)
