// The fields of a request that make up its conversation: messages, tools, formats and arguments.
#pragma once

#include "front/http/fields.h"
#include "rpc/inference.h"

Sheaf__V1__Chat *read_chat(const fields *body);
