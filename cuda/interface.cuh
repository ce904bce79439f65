// The project's C headers, as C++ sees them.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

extern "C" {
#include "base/numbers.h"
#include "cuda/cuda.h"
#include "model/backend.h"
#include "model/formulas.h"
}
