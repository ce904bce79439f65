// The one reader of keys, tokens, passwords and PEM files, as people save and paste them.
//
// It takes any line ends, and ignores invisible characters (the byte-order mark among them), spaces
// around a line, `#` comments, and quotes around a value. What is left unclear is refused with its
// line. No message quotes the text.
#pragma once

#include <sys/stat.h>

#include "base/status.h"

// A file that may be replaced while the server runs. It starts zeroed, but for its path. One thread
// at a time.
typedef struct {
  const char *path;  // NULL: there is none, and `text` stays NULL
  char *text;        // trimmed lines that end in "\n"; empty after a failure
  status result;     // of the last read
  struct stat read_as;
  double looked_at;
} secret_file;

MUST_USE status secret_file_read(secret_file *self);
void secret_file_deinit(secret_file *self);

// Reads the file again if it has changed, and says so. A change is seen within a second.
bool secret_file_refresh(secret_file *self);

// Splits a line of `text`, in place, into `count` words of printable ASCII. `form` describes them,
// for the message. After a comment or an empty line, `words[0]` is NULL.
MUST_USE status secret_split_line(char *line, const char *form, int count, char **words);

// These give a string to free, or NOT_FOUND if there is nothing but comments. `source` names the
// text in messages.

// A key or token: one word, with nothing else beside it.
MUST_USE status secret_parse_value(const char *source, const char *text, char **out);
MUST_USE status secret_read_value(const char *path, char **out);

// A password: the whole first line, which may have spaces and any letters.
MUST_USE status secret_parse_phrase(const char *source, const char *text, char **out);
MUST_USE status secret_read_phrase(const char *path, char **out);
