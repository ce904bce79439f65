// Checks certificates and keys before gRPC gets them, which would only log why it can't use them.
#pragma once

#include "rpc/auth/secret_file.h"

// Each accepts files that have no path.
MUST_USE status pem_check_authority(const secret_file *authority);
MUST_USE status pem_check_pair(const secret_file *certificate, const secret_file *private_key);
