//! The TLS settings for OpenStack: the CA certificates that we trust, and our client certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::{ClientCertificate, Cloud, Located, Place, Problem};
use crate::runtime::{Verifier, crypto_provider, read_credential_file, root_cause};

pub fn client_config(cloud: &Cloud) -> Result<ClientConfig, Problem> {
    let failed = |error| cannot_set_up(&cloud.ca_file.place, &error);
    let trusted = match cloud.ca_file.clone().transpose() {
        Some(file) => certificates_in(&file)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let builder = ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(failed)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(trusted, cloud.insecure)));
    let Some(ClientCertificate { certificate, key }) = &cloud.client_certificate else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = certificates_in(certificate)?;
    let no_key = || not_pem(&key.value, &key.place, "key for the certificate");
    let key = PrivateKeyDer::from_pem_slice(&read_credential_file(&key.value, &key.place)?).map_err(|_| no_key())?;
    builder.with_client_auth_cert(chain, key).map_err(|_| no_key())
}

pub fn cannot_set_up(ca_option: &Place, error: &(dyn std::error::Error + 'static)) -> Problem {
    ca_option.problem(format!("TLS cannot be set up: {}", root_cause(error)), "Check this file, certfile and keyfile")
}

fn certificates_in(Located { value: path, place }: &Located<PathBuf>) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_credential_file(path, place)?).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| not_pem(path, place, "certificate"))
}

fn not_pem(path: &Path, place: &Place, wanted: &str) -> Problem {
    place.problem(format!("{} holds no {wanted}", path.display()), "Name a file in PEM format")
}
