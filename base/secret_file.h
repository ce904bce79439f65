// Reads every file that holds a secret: API keys, tokens, passwords and PEM files.
//
// It tolerates what editors and pasting add: any line ends, invisible characters such as the
// byte-order mark, spaces around a line, `#` comments, and quotes around a value. Anything still
// ambiguous is refused, with its line number. No error message quotes the file.
#pragma once

#include <sys/stat.h>

#include "base/status.h"

// A file that may be replaced while the server runs. Set `path` and zero the rest. One thread at a
// time may use it.
typedef struct {
  const char *path;  // NULL: there is none, and `text` stays NULL
  char *text;        // trimmed lines that end in "\n"; empty after a failure
  status result;     // of the last read
  struct stat read_as;
  double looked_at;
} secret_file;

MUST_USE status secret_file_read(secret_file *self);
void secret_file_deinit(secret_file *self);

// Reads the file again, and returns true, if it has changed. A change is seen within a second.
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
