// An activation φ that is fixed when compiling, which leaves a kernel's loops without branches.
#pragma once
#include "functions.cuh"

// Its number in functions.cuh.
#ifndef FUNCTION
#define FUNCTION 0
#endif
constexpr Function PHI = (Function)FUNCTION;
