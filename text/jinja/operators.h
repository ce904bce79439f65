// Python's operators, and Jinja's way of looking inside a value.
#pragma once

#include "text/jinja/syntax.h"

value operate(workspace *work, operation kind, value left, value right);

// `subject.name` tries a method and then an item; `subject[key]` does the reverse.
value get_attribute(workspace *work, value subject, value name);
value get_item(workspace *work, value subject, value key);

// Each bound is an integer or none.
value get_slice(workspace *work, value subject, const value bounds[3]);
