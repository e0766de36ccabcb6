//! A TLS Secret for the host `shop.test`.

use pem::Pem;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as P_256, EcdsaKeyPair, KeyPair};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::harness::*;

/// The repository holds no private key, so this puts a new public key into the certificate `shop.pem`. That breaks its
/// signature, which only a client would check.
pub fn create_secret(namespace: &Namespace<'_>, name: &str) {
    let random = SystemRandom::new();
    let key = EcdsaKeyPair::generate_pkcs8(&P_256, &random).unwrap();
    let pair = EcdsaKeyPair::from_pkcs8(&P_256, key.as_ref(), &random).unwrap();

    let mut certificate = pem::parse(include_str!("shop.pem")).unwrap().into_contents();
    let parsed = Certificate::from_der(&certificate).unwrap();
    let old_key = parsed.tbs_certificate().subject_public_key_info().subject_public_key.raw_bytes();
    let start = certificate.windows(old_key.len()).position(|bytes| bytes == old_key).unwrap();
    certificate[start..][..old_key.len()].copy_from_slice(pair.public_key().as_ref());

    let data = json!({
        "tls.crt": pem::encode(&Pem::new("CERTIFICATE", certificate)),
        "tls.key": pem::encode(&Pem::new("PRIVATE KEY", key.as_ref())),
    });
    namespace.object("Secret", name).fields(json!({"type": "kubernetes.io/tls", "stringData": data})).create();
}
