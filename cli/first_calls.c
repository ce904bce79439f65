#include "cli/first_calls.h"

#include <stdio.h>

#include "base/memory.h"

static void print_shell_word(const char *word) {
  putchar('\'');
  for (; *word; word++) {
    if (*word == '\'') fputs("'\\'", stdout);
    putchar(*word);
  }
  putchar('\'');
}

static void print_generate(const char *address, bool takes_text) {
  char *program = realpath("/proc/self/exe", NULL);
  printf("  ");
  print_shell_word(program ? program : "sheaf");
  printf(" generate --server ");
  print_shell_word(address);
  printf(" --max-tokens 32 %s\n\n", takes_text ? "'Once upon a time'" : "--prompt-ids 1,2,3");
  free(program);
}

static void print_grpcurl(const char *address, bool takes_text) {
  printf("  grpcurl -plaintext -d '{\"prompt\": %s, \"max_tokens\": 32}' ",
         takes_text ? "{\"text\": \"Once upon a time\"}" : "{\"tokens\": {\"ids\": [1, 2, 3]}}");
  print_shell_word(address);
  printf(" sheaf.v1.Inference/Decode\n\n");
}

static void print_curl(const char *address) {
  char *url = format_string("http://%s/v1/chat/completions", address);
  printf("  curl ");
  print_shell_word(url);
  printf(" -d '{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}],");
  printf(" \"max_tokens\": 32}'\n\n");
  free(url);
}

void print_first_calls(const char *grpc_address, const char *http_address, bool takes_text) {
  printf("Ready. Try one of these in another terminal:\n\n");
  print_generate(grpc_address, takes_text);
  print_grpcurl(grpc_address, takes_text);
  if (http_address && takes_text) print_curl(http_address);
  fflush(stdout);
  clearerr(stdout);  // a server is of use even if nobody reads these
}
