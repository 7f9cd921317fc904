//! The parts of `/etc` that are copied by content, and not by package ownership.

pub const ALTERNATIVES_DIRECTORY: &str = "/etc/alternatives";
/// The paths that a sandbox gets from the copy of the certificates.
pub const FILTERED_PATHS: [&str; 8] = [
    ALTERNATIVES_DIRECTORY,
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/ca-certificates/extracted",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/ca-trust",
    "/etc/pki/java",
];
