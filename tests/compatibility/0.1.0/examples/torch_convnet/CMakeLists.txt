# A project of its own: cmake -B build -DCMAKE_PREFIX_PATH="HVCORE_PREFIX;LIBTORCH_PREFIX"
cmake_minimum_required(VERSION 3.22)
project(convnet LANGUAGES CXX)

if(NOT TARGET hvcore::hvcore)
  find_package(hvcore REQUIRED)
endif()
find_package(Torch REQUIRED)

add_executable(convnet main.cpp)
target_link_libraries(convnet PRIVATE hvcore::hvcore ${TORCH_LIBRARIES})

# conda's LibTorch needs the newer C++ library that lies beside it.
target_link_directories(convnet PRIVATE ${TORCH_INSTALL_PREFIX}/lib)
