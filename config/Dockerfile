# UNTESTED: this image has never been built or run.
#
#   docker build -f config/Dockerfile -t weir .
#   docker run -p 8080:8080 -v "$PWD/etc:/etc/weir:ro" -v weir:/var/lib/weir weir
#
# In weir.toml, set server.listen to "0.0.0.0:8080" and server.state_dir to "/var/lib/weir".
# The image has no Node or Python; add what your stdio upstreams need.

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends cmake
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY benches benches
COPY loadtest loadtest
COPY src src
RUN cargo build --release --locked --bin weir

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home weir \
    && install -d -o weir -m 0700 /var/lib/weir
COPY --from=build /src/target/release/weir /usr/local/bin/weir
USER 10001
EXPOSE 8080 9090
ENTRYPOINT ["weir", "-c", "/etc/weir/weir.toml"]
CMD ["serve", "--log-format", "json"]
