"""C code and descriptors from .proto files, through the toolchain's protoc."""

load("@host//:prefix.bzl", "PREFIX")

_PROTOC = "{0}/bin/protoc --plugin={0}/bin/protoc-gen-c".format(PREFIX)

def c_proto_library(name, srcs, **kwargs):
    """Makes a C library of messages. `a/b.proto` is included as "proto/a/b.pb-c.h".

    protobuf-c cuts a `string` at its first NUL. `bytes` is the same on the wire and keeps its
    length, so the C code is generated as if every `string` field were `bytes`.

    Args:
      name: the library.
      srcs: .proto files that import nothing.
      **kwargs: for the cc_library.
    """
    sources = [src.replace(".proto", ".pb-c.c") for src in srcs]
    headers = [src.replace(".proto", ".pb-c.h") for src in srcs]
    native.genrule(
        name = name + "_code",
        srcs = srcs,
        outs = sources + headers,
        cmd = """
            copy=$$(mktemp -d) && cp -L --parents $(SRCS) $$copy
            (cd $$copy && sed -i -E 's/^( *(repeated )?)string /\\1bytes /' $(SRCS))
            {} -I$$copy --c_out=$(BINDIR) $(SRCS) && rm -r $$copy
        """.format(_PROTOC),
    )
    native.cc_library(name = name, srcs = sources, hdrs = headers, **kwargs)

def embedded_descriptors(name, srcs):
    """Writes `name`.inc: the files' FileDescriptorSet, as the numbers of a C initializer."""
    native.genrule(
        name = name,
        srcs = srcs,
        outs = [name + ".inc"],
        cmd = """
            {} -I{} --include_source_info --descriptor_set_out=$@.bin $(SRCS)
            od -An -v -tu1 $@.bin | sed -E 's/[0-9]+/&,/g' >$@ && rm $@.bin
        """.format(_PROTOC, native.package_name()),
    )
