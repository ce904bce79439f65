#include "cli/access.h"

client_options client_options_of(const settings *asked) {
  return (client_options){
      .authority = asked->tls_ca,
      .certificate = asked->tls_client_cert,
      .private_key = asked->tls_client_key,
      .api_key = asked->api_key_file,
  };
}

status open_client(const settings *asked, loop *owner, const char *address, service **out) {
  client_options options = client_options_of(asked);
  return client_connect(owner, address, &options, out);
}

status open_guard(const settings *asked, guard **out) {
  guard_options options = {
      .api_keys = asked->api_keys,
      .certificate = asked->tls_cert,
      .private_key = asked->tls_key,
      .client_authority = asked->tls_client_ca,
      .no_auth = asked->no_auth,
  };
  return guard_create(&options, out);
}

status open_keeper(const settings *asked, loop *owner, session_keeper **out) {
  session_limits limits = DEFAULT_SESSION_LIMITS;
  limits.idle_seconds = asked->session_ttl;
  limits.count = asked->tenant_sessions;
  limits.streams = asked->tenant_streams;
  session_store *store = NULL;
  if (asked->store) {
    valkey_options options = {asked->store, asked->store_ca, asked->store_password_file};
    TRY(with_context(valkey_store_create(owner, &options, limits, &store), "--store"));
  }
  *out = session_keeper_create(owner, limits, store);
  return ok();
}
