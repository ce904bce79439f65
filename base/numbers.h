// Small arithmetic that every layer needs. Arguments may be evaluated twice.
#pragma once

#include <sys/param.h>  // MIN and MAX

#define DIVIDE_UP(value, divisor) (((value) + (divisor) - 1) / (divisor))
#define ROUND_UP(value, multiple) (DIVIDE_UP(value, multiple) * (multiple))
