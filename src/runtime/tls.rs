//! Verifies a server's certificate for the OpenStack and Kubernetes clients.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::der::Decode;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but reqwest and kube are built with it too")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Verifies as rustls does, but also accepts a server whose own certificate is among the trusted ones. `openssl req
/// -x509` marks a self-signed certificate as a CA certificate, and rustls refuses those for servers.
#[derive(Debug)]
pub struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    authorities: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
    /// The operator has turned verification off, so any server is accepted.
    is_insecure: bool,
}

impl Verifier {
    pub fn new(trusted: Vec<CertificateDer<'static>>, is_off: bool) -> Self {
        let mut authorities = RootCertStore::empty();
        authorities.add_parsable_certificates(trusted.iter().cloned());
        Self {
            trusted,
            authorities,
            algorithms: crypto_provider().signature_verification_algorithms,
            is_insecure: is_off,
        }
    }
}

fn check_dates(certificate: &CertificateDer, now: UnixTime) -> Result<(), CertificateError> {
    let certificate = x509_cert::Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let validity = certificate.tbs_certificate().validity();
    let [not_before, not_after] =
        [validity.not_before, validity.not_after].map(|time| UnixTime::since_unix_epoch(time.to_unix_duration()));
    if now < not_before {
        Err(CertificateError::NotValidYetContext { time: now, not_before })
    } else if now > not_after {
        Err(CertificateError::ExpiredContext { time: now, not_after })
    } else {
        Ok(())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.is_insecure {
            let parsed = ParsedCertificate::try_from(own)?;
            let Self { authorities, algorithms, .. } = self;
            match verify_server_cert_signed_by_trust_anchor(&parsed, authorities, intermediates, now, algorithms.all) {
                Err(_) if self.trusted.contains(own) => check_dates(own, now)?,
                verdict => verdict?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.is_insecure {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => verify_tls12_signature(message, certificate, signature, &self.algorithms),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.is_insecure {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => verify_tls13_signature(message, certificate, signature, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
pub mod tests {
    use std::time::Duration;

    use rustls::pki_types::pem::PemObject;

    use super::*;

    /// A certificate for 127.0.0.1 with `CA:TRUE`, valid from the year 2000 to 2200. Its key is used only in tests.
    pub const SELF_SIGNED: &str = "-----BEGIN CERTIFICATE-----
MIH6MIGtoAMCAQICAQEwBQYDK2VwMBMxETAPBgNVBAMMCGtleXN0b25lMCAXDTAw
MDEwMTAwMDAwMFoYDzIyMDAwMTAxMDAwMDAwWjATMREwDwYDVQQDDAhrZXlzdG9u
ZTAqMAUGAytlcAMhACmmeFEfJFbNw/DjThF6jLD8uchH1da5vuYbbJl1MiFuoyQw
IjAPBgNVHRMBAf8EBTADAQH/MA8GA1UdEQQIMAaHBH8AAAEwBQYDK2VwA0EAY/lj
ku61ZvxBTotKFzPILy/vD97dYR9GXXGZ0CChRYQ4sjxFTRuR8yGCghCJS6mWddi9
JnTUM/TXhdG9WYMRDQ==
-----END CERTIFICATE-----
";
    pub const ITS_KEY: &str = "-----BEGIN PRIVATE KEY-----
MC4CAQAwBQYDK2VwBCIEIN8ikpwXIFd7PclS0lE1k57DDbonNjppLbc7KFn4IZ7V
-----END PRIVATE KEY-----
";

    #[test]
    fn a_trusted_certificate_must_still_have_the_name_and_be_valid_now() {
        let own = CertificateDer::from_pem_slice(SELF_SIGNED.as_bytes()).unwrap();
        let verdict = |name: &'static str, year: u64| {
            let now = UnixTime::since_unix_epoch(Duration::from_hours((year - 1970) * 365 * 24));
            let verifier = Verifier::new(vec![own.clone()], false);
            format!("{:?}", verifier.verify_server_cert(&own, &[], &name.try_into().unwrap(), &[], now))
        };
        assert!(verdict("127.0.0.1", 2030).starts_with("Ok"));
        assert!(verdict("127.0.0.2", 2030).contains("NotValidForName"));
        assert!(verdict("127.0.0.1", 1999).contains("NotValidYet"));
        assert!(verdict("127.0.0.1", 2201).contains("Expired"));
    }
}
