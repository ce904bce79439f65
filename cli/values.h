// Readers for the kinds of value that options take.
//
// Each stores into a field of the type that it names, and fails with what it expected.
#pragma once

#include "base/status.h"

typedef status value_reader(const char *text, void *field);

value_reader read_switch;       // bool
value_reader read_count;        // int, from 0
value_reader read_positive;     // int, from 1
value_reader read_seed;         // uint64_t
value_reader read_real;         // double
value_reader read_seconds;      // double, from 0
value_reader read_timeout;      // double, above 0
value_reader read_rate;         // double, above 0
value_reader read_size;         // size_t
value_reader read_size_or_0;    // size_t
value_reader read_text;         // const char *
value_reader read_address;      // const char *: HOST:PORT
value_reader read_head;         // int
value_reader read_activations;  // int
value_reader read_kv_type;      // bool: whether it is FP8
value_reader read_log_format;   // bool: whether it is JSON
value_reader read_devices;      // device_list
value_reader read_join;         // const char *: HOST:PORT or -
value_reader read_ids;          // id_list
