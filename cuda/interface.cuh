// The project's C headers for weights, as C++ sees them. The codecs include no others.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

extern "C" {
#include "base/numbers.h"
#include "model/ops/gate.h"
#include "model/weights/weights.h"
}
