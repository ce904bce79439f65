#include "cli/options.h"

#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define AT(field) offsetof(settings, field)

const option_spec option_specs[] = {
    {OPTIONS_CLIENT, "server", "ADDR", AT(server), read_address, NULL,
     "call a running server in place of loading MODEL"},
    {OPTIONS_CLIENT, "model", "NAME", AT(remote_model), read_text, NULL,
     "the model to call, where a server has several"},
    {OPTIONS_STATUS, "server", "ADDR", AT(server), read_address, "127.0.0.1:50051",
     "a coordinator, or any other server"},
    {OPTIONS_PROMPT | OPTIONS_BENCH | OPTIONS_STATUS, "json", NULL, AT(json), read_switch, NULL,
     "print one JSON object"},
    {OPTIONS_PROMPT, "prompt-ids", "1,2,3", AT(prompt_ids), read_ids, NULL,
     "the prompt as token ids"},

    {OPTIONS_INSPECT, "plan", NULL, AT(plan), read_switch, NULL,
     "list the GPU kernels that each product would run"},

    {OPTIONS_BENCH, "streams", "N", AT(streams), read_positive, "1", "calls under way at once"},
    {OPTIONS_BENCH, "prompt-tokens", "N", AT(prompt_tokens), read_positive, "1024",
     "the length of each prompt"},
    {OPTIONS_BENCH, "max-tokens", "N", AT(max_tokens), read_positive, "128",
     "tokens that each call generates"},
    {OPTIONS_BENCH, "requests", "N", AT(requests), read_positive, NULL,
     "calls to measure (default: 4 for each stream)"},
    {OPTIONS_BENCH, "prefilled", NULL, AT(prefilled), read_switch, NULL,
     "have the server cache one prompt for each stream first, to time decoding alone"},
    {OPTIONS_BENCH, "rate", "R", AT(rate), read_rate, NULL,
     "start R calls a second at random times, in place of --streams"},
    {OPTIONS_BENCH, "duration", "SECONDS", AT(duration), read_timeout, "10",
     "how long calls arrive at a rate"},
    {OPTIONS_BENCH, "first-token-ms", "MS", AT(first_token_ms), read_positive, NULL,
     "find the highest rate at which 99% of first tokens come within MS"},
    {OPTIONS_BENCH, "between-tokens-ms", "MS", AT(between_tokens_ms), read_positive, NULL,
     "and 99% of later tokens within MS"},
    {OPTIONS_BENCH, "agents", "N", AT(agents), read_positive, NULL,
     "run N sessions of many turns, in place of --streams"},
    {OPTIONS_BENCH, "turns", "N", AT(turns), read_positive, "8", "that each agent takes"},
    {OPTIONS_BENCH, "turn-tokens", "N", AT(turn_tokens), read_positive, "256",
     "that an agent adds before each turn, as a tool's result would"},
    {OPTIONS_BENCH, "shared-tokens", "N", AT(shared_tokens), read_count, "4096",
     "that all agents have before their own --prompt-tokens"},
    {OPTIONS_BENCH, "pause", "SECONDS", AT(pause), read_seconds, "1",
     "that an agent waits before each turn, on average"},
    {OPTIONS_BENCH, "url", "URL", AT(url), read_text, NULL,
     "call any server of the OpenAI API in place of loading MODEL"},
    {OPTIONS_BENCH, "over-http", NULL, AT(over_http), read_switch, NULL,
     "call MODEL through the OpenAI API, not gRPC"},
    {OPTIONS_BENCH, "forced-gain", "G", AT(forced_gain), read_rate, NULL,
     "verify all drafts and keep G tokens a step, right or not; needs MODEL"},
    {OPTIONS_CHAT, "system", "TEXT", AT(system), read_text, NULL, "the system prompt"},
    {OPTIONS_CHAT, "image", "FILE", AT(image), read_text, NULL,
     "a picture to go with the first message"},
    {OPTIONS_CHAT, "reasoning-effort", "LEVEL", AT(reasoning_effort), read_text, NULL,
     "none, low, medium or high, for a model that reasons"},
    {OPTIONS_GENERATE, "max-tokens", "N", AT(max_tokens), read_positive, NULL,
     "the most tokens to generate (default: the rest of the context)"},
    {OPTIONS_GENERATE, "ignore-eos", NULL, AT(ignore_eos), read_switch, NULL,
     "go on past the model's end tokens"},

    {OPTIONS_SAMPLING, "temperature", "T", AT(temperature), read_real, NULL,
     "0 is greedy (sampling defaults to the checkpoint's)"},
    {OPTIONS_SAMPLING, "top-k", "K", AT(top_k), read_count, NULL,
     "keep the K likeliest tokens; 0 keeps all"},
    {OPTIONS_SAMPLING, "top-p", "P", AT(top_p), read_real, NULL,
     "keep the fewest tokens that hold this probability"},
    {OPTIONS_SAMPLING, "min-p", "P", AT(min_p), read_real, NULL,
     "keep tokens at least P times as likely as the best"},
    {OPTIONS_SAMPLING, "repetition-penalty", "X", AT(repetition_penalty), read_real, NULL,
     "scale down the logits of tokens seen; 1 is off"},
    {OPTIONS_SAMPLING, "presence-penalty", "X", AT(presence_penalty), read_real, NULL,
     "subtract X from the logit of each token generated"},
    {OPTIONS_SAMPLING, "frequency-penalty", "X", AT(frequency_penalty), read_real, NULL,
     "subtract X for each time that it was"},
    {OPTIONS_SAMPLING, "seed", "S", AT(seed), read_seed, NULL, "repeat a run (default: random)"},

    {OPTIONS_COORDINATOR, "workers", "ADDR,...", AT(workers), read_text, NULL,
     "HOST:PORT of each worker; a name stands for all its addresses"},
    {OPTIONS_COORDINATOR, "worker-timeout", "SECONDS", AT(worker_timeout), read_timeout, "3",
     "how long a worker may be silent before its streams move"},
    {OPTIONS_COORDINATOR, "failover-timeout", "SECONDS", AT(failover_timeout), read_seconds, "60",
     "how long a stream waits for a worker to move to"},
    {OPTIONS_COORDINATOR, "drain-delay", "SECONDS", AT(drain_delay), read_seconds, "5",
     "how long new calls are still taken after SIGTERM"},
    {OPTIONS_CALLING, "api-key-file", "FILE", AT(api_key_file), read_text, NULL,
     "call with the key in this file"},
    {OPTIONS_CALLING, "tls-ca", "FILE", AT(tls_ca), read_text, NULL,
     "call over TLS, and trust this authority"},
    {OPTIONS_CALLING, "tls-client-cert", "FILE", AT(tls_client_cert), read_text, NULL,
     "call with this certificate"},
    {OPTIONS_CALLING, "tls-client-key", "FILE", AT(tls_client_key), read_text, NULL,
     "its private key"},
    {OPTIONS_STORE, "store", "URL", AT(store), read_text, NULL,
     "keep sessions in valkey[s]://[[USER]:PASSWORD@]HOST[:PORT] (default: in memory)"},
    {OPTIONS_STORE, "store-password-file", "FILE", AT(store_password_file), read_text, NULL,
     "its password, in place of the URL's"},
    {OPTIONS_STORE, "store-ca", "FILE", AT(store_ca), read_text, NULL,
     "the authority of a valkeys:// server (default: the system's)"},

    {OPTIONS_SERVER, "listen", "ADDR", AT(listen), read_address, "127.0.0.1:50051",
     "gRPC; port 0 picks a free one"},
    {OPTIONS_HTTP, "http", "ADDR", AT(http), read_address, "127.0.0.1:8000",
     "the OpenAI and Anthropic APIs"},
    {OPTIONS_HTTP, "allowed-origins", "URL,...", AT(allowed_origins), read_text, NULL,
     "web pages that may call the HTTP port (CORS), or *"},
    {OPTIONS_SERVER, "allowed-hosts", "NAME,...", AT(allowed_hosts), read_text, NULL,
     "further names by which callers know the ports that ask for no key, or *"},
    {OPTIONS_SERVER, "admin", "ADDR", AT(admin), read_address, "127.0.0.1:9090",
     "/livez, /readyz and /metrics"},
    {OPTIONS_SERVER, "api-keys", "FILE", AT(api_keys), read_text, NULL,
     "ask callers for a key; each line is TENANT KEY"},
    {OPTIONS_SERVER, "tls-cert", "FILE", AT(tls_cert), read_text, NULL,
     "serve TLS with this certificate"},
    {OPTIONS_SERVER, "tls-key", "FILE", AT(tls_key), read_text, NULL, "its private key"},
    {OPTIONS_SERVER, "tls-client-ca", "FILE", AT(tls_client_ca), read_text, NULL,
     "ask callers for a certificate from this authority"},
    {OPTIONS_SERVER, "no-auth", NULL, AT(no_auth), read_switch, NULL,
     "let other hosts call with no key or certificate"},
    {OPTIONS_SERVER, "tenant-sessions", "N", AT(tenant_sessions), read_positive, "100000",
     "sessions that a tenant may keep"},
    {OPTIONS_SERVER, "tenant-streams", "N", AT(tenant_streams), read_positive, "4096",
     "calls that a tenant may have open here"},
    {OPTIONS_SERVER | OPTIONS_RANK, "log-format", "KIND", AT(json_log), read_log_format, "text",
     "text or json"},
    {OPTIONS_SERVER, "session-ttl", "SECONDS", AT(session_ttl), read_timeout, "3600",
     "how long an idle session is kept"},
    {OPTIONS_SERVER | OPTIONS_RANK, "drain-timeout", "SECONDS", AT(drain_timeout), read_seconds,
     "25", "how long calls may go on after SIGTERM"},
    {OPTIONS_SERVER, "stall-timeout", "SECONDS", AT(stall_timeout), read_timeout, "60",
     "how long a client may leave a reply unread"},
    {OPTIONS_ENGINE, "step-timeout", "SECONDS", AT(step_timeout), read_timeout, "60",
     "how long a batch may take before health turns red"},

    {OPTIONS_ENGINE, "ranks", "N", AT(ranks), read_positive, NULL,
     "the model's ranks on all hosts (default: one for each of --devices)"},
    {OPTIONS_ENGINE, "rank-listen", "ADDR", AT(rank_listen), read_address, "127.0.0.1:50052",
     "where the ranks of other hosts join"},
    {OPTIONS_RANK, "join", "ADDR", AT(join), read_join, NULL, "the worker's --rank-listen"},
    {OPTIONS_ENGINE | OPTIONS_RANK, "rank-token", "FILE", AT(rank_token), read_text, NULL,
     "a secret that the ranks of all hosts share"},
    {OPTIONS_ENGINE | OPTIONS_RANK, "sharers", "N", AT(sharers), read_positive, NULL,
     "the ranks on this one's device, if some are started apart"},
    {OPTIONS_ENGINE | OPTIONS_RANK, "host-ranks", "N", AT(host_ranks), read_positive, NULL,
     "the ranks that share --host-kv, if some are started apart"},

    {OPTIONS_MODEL | OPTIONS_RANK, "devices", "LIST", AT(devices), read_devices, NULL,
     "0, 0,1, all, cpu or cpu,cpu (default: GPU 0, else the CPU)"},
    {OPTIONS_MODEL, "rank-timeout", "SECONDS", AT(rank_timeout), read_timeout, "5",
     "how long one of several ranks may be silent"},
    {OPTIONS_MODEL, "expert-memory", "SIZE", AT(expert_memory), read_size, NULL,
     "each GPU's memory for experts; the host keeps the rest (default: all fit)"},
    {OPTIONS_MODEL, "head", "PLAN", AT(head), read_head, "auto",
     "auto, stored or refined are exact; fp8-row, fp8-block or fp8-residual save memory"},
    {OPTIONS_MEMORY | OPTIONS_RANK, "draft", "DRAFTER", AT(draft), read_text, "auto",
     "what guesses tokens ahead: auto, none, lookup, or a drafter's folder or ID"},
    {OPTIONS_MODEL, "draft-tokens", "N", AT(draft_tokens), read_positive, NULL,
     "the most drafts that a stream brings to a step (default: 7, or the drafter's)"},
    {OPTIONS_MEMORY | OPTIONS_RANK, "no-images", NULL, AT(no_images), read_switch, NULL,
     "take no images, and leave the vision tower's memory to the KV cache"},
    {OPTIONS_MEMORY | OPTIONS_RANK, "image-tokens", "N", AT(image_tokens), read_positive, NULL,
     "the most tokens that an image becomes (default: the checkpoint's)"},
    {OPTIONS_MEMORY | OPTIONS_RANK, "mmproj", "FILE", AT(mmproj), read_text, NULL,
     "a GGUF model's vision tower (default: the mmproj file beside it)"},
    {OPTIONS_MODEL, "name", "NAME", AT(name), read_text, NULL,
     "the model's name in calls (default: its id or folder)"},
    {OPTIONS_MODEL, "override-generation-config", "JSON", AT(generation), read_text, NULL,
     "keys that replace those of the checkpoint's generation config"},
    {OPTIONS_TEMPLATE, "chat-template", "FILE", AT(chat_template), read_text, NULL,
     "a Jinja template to use in place of the checkpoint's"},
    {OPTIONS_MODEL, "context", "N", AT(context), read_positive, NULL,
     "the most tokens in a session (default: the model's, or what fits)"},
    {OPTIONS_MODEL, "step-tokens", "N", AT(step_tokens), read_positive, NULL,
     "the most tokens in one batch (default: what suits the device)"},
    {OPTIONS_MEMORY, "gpu-memory", "SIZE", AT(gpu_memory), read_size, NULL,
     "the device memory to use, such as 24GB (default: what is free)"},
    {OPTIONS_MEMORY, "kv", "TYPE", AT(fp8_cache), read_kv_type, "full",
     "how keys and values are held: full, or fp8 to save memory at some loss"},
    {OPTIONS_MEMORY, "activations", "TYPE", AT(activations), read_activations, "auto",
     "the inputs of large products: auto (as the checkpoint declares), 16 or fp8"},

    {OPTIONS_BATCHING, "kv-tokens", "N", AT(kv_tokens), read_positive, NULL,
     "the most tokens in KV memory (default: what fits)"},
    {OPTIONS_BATCHING | OPTIONS_RANK, "host-kv", "SIZE", AT(host_kv), read_size_or_0, NULL,
     "host memory for pages that leave the GPUs, or 0 (default: half of what is left)"},
    {OPTIONS_BATCHING, "max-streams", "N", AT(max_streams), read_positive, NULL,
     "calls that run at once (default: up to 2048, by the device's memory)"},
    {OPTIONS_BATCHING, "token-gap", "SECONDS", AT(token_gap), read_seconds, "0.04",
     "how long prompts may make a batch that has streams; 0: any time"},
    {OPTIONS_BATCHING, "max-queue", "N", AT(max_queue), read_count, "1024",
     "further calls that may wait"},
};

const int option_count = COUNT_OF(option_specs);
_Static_assert(COUNT_OF(option_specs) <= OPTION_LIMIT, "`given` has a bit for each option");

bool takes_model(const command *chosen) {
  return chosen->groups & (OPTIONS_LOADING | OPTIONS_RANK);
}

void print_command_help(const command *chosen) {
  printf("%s.\n\nUsage: sheaf %s", chosen->summary, chosen->name);
  if (takes_model(chosen)) {
    fputs(chosen->groups & OPTIONS_CLIENT ? " (MODEL | --server ADDR)" : " MODEL", stdout);
  }
  if (chosen->input) printf(" (%s | --prompt-ids 1,2,3)", chosen->input);
  printf(" [OPTIONS]\n\n");
  if (takes_model(chosen)) {
    puts("MODEL is a folder, a GGUF file or a Hugging Face ID[@REVISION].\n");
  }
  for (const option_spec *spec = option_specs; spec < option_specs + option_count; spec++) {
    if (!(spec->group & chosen->groups)) continue;
    printf("  --%s %-*s %s", spec->name, 24 - (int)strlen(spec->name),
           spec->placeholder ? spec->placeholder : "", spec->help);
    if (spec->fallback) printf(" (default: %s)", spec->fallback);
    putchar('\n');
  }
  printf("\nEach option has a variable too: SHEAF_GPU_MEMORY for --gpu-memory. Flags win.\n");
  printf("\nExample:\n  sheaf %s %s\n", chosen->name, chosen->example);
}
