# Writes FUNCTION.cpp, whose FUNCTION in NAMESPACE gives the text of each of FILES
# by its name without the extension.
set(source "#include <string_view>\nnamespace ${NAMESPACE} {\n")
string(APPEND source "std::string_view ${FUNCTION}(std::string_view name) {\n")
foreach(file ${FILES})
  cmake_path(GET file STEM name)
  file(READ ${file} text)
  string(APPEND source "if (name == \"${name}\") return R\"text(${text})text\";\n")
endforeach()
file(WRITE ${FUNCTION}.cpp "${source}return {};\n}\n}\n")
