// The example calls that a server prints once it is ready, to paste into a shell.
#pragma once

#include <stdbool.h>

// `http_address` is NULL where there is no such port.
void print_first_calls(const char *grpc_address, const char *http_address, bool takes_text);
