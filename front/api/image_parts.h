// The images in a message's content, in the form of any of the APIs. No URL is ever fetched.
#pragma once

#include "front/api/fields.h"

bool is_image_part(const fields *part);

// The file that an image's part holds, which the caller frees.
MUST_USE status read_image_part(const fields *part, byte_string *out);
