# The image of the controller and the daemon. `make image` builds the same one with no container engine.

# Any Debian with Rust 1.95 or newer. Not a slim one, which drops files that the image takes from it.
ARG BUILDER=rust:1.95-trixie

FROM $BUILDER AS build
WORKDIR /src
COPY tools/apt-install tools/
RUN tools/apt-install build-essential ca-certificates clang netbase nftables
COPY . .
RUN tools/build-programs && tools/image-root /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/sbin:/usr/bin SSL_CERT_FILE=/etc/ssl/cert.pem
USER 1000:1000
CMD ["kuryr-controller", "--config-dir", "/etc/kuryr"]
