//! Validates a certificate and its key, and packs them as PKCS#12, the only format that Octavia accepts.
//!
//! The validation matters because a single certificate that HAProxy cannot load would break the listener for the whole
//! IngressClass.

use std::collections::BTreeSet;

use jiff::Timestamp;
use ring::{digest, hmac};
use rustls::pki_types::PrivateKeyDer;
use secrecy::SecretSlice;
use serde_json::json;
use x509_cert::Certificate;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::api::ingress::KeyPair;
use crate::api::strong_digest;

const MAX_PEM_BYTES: usize = 64 << 10;
/// By default, Barbican accepts secrets of up to 20,000 characters of base64.
const MAX_BUNDLE_BYTES: usize = 14 << 10;
const MAX_NAMES: usize = 200;

const fn oid(dotted: &str) -> ObjectIdentifier {
    ObjectIdentifier::new_unwrap(dotted)
}

const RSA: ObjectIdentifier = oid("1.2.840.113549.1.1.1");
const ELLIPTIC_CURVE: ObjectIdentifier = oid("1.2.840.10045.2.1");
/// MD5 and SHA-1 with RSA, and SHA-1 with ECDSA.
const WEAK_SIGNATURES: [ObjectIdentifier; 3] =
    [oid("1.2.840.113549.1.1.4"), oid("1.2.840.113549.1.1.5"), oid("1.2.840.10045.4.1")];
const DATA: ObjectIdentifier = oid("1.2.840.113549.1.7.1");
const KEY_BAG: ObjectIdentifier = oid("1.2.840.113549.1.12.10.1.1");
const CERTIFICATE_BAG: ObjectIdentifier = oid("1.2.840.113549.1.12.10.1.3");
const X509: ObjectIdentifier = oid("1.2.840.113549.1.9.22.1");
const SHA_256: ObjectIdentifier = oid("2.16.840.1.101.3.4.2.1");

pub(super) const INTEGER: u8 = 0x02;
pub(super) const OCTETS: u8 = 0x04;
pub(super) const SEQUENCE: u8 = 0x30;
pub(super) const EXPLICIT: u8 = 0xa0;
const NULL: [u8; 2] = [0x05, 0];

#[derive(Clone, Debug)]
pub struct Bundle {
    /// The digest of the certificate chain.
    pub digest: String,
    /// The host names by which HAProxy selects the certificate, in lower case.
    pub names: BTreeSet<String>,
    /// When the first certificate of the chain expires.
    pub expires: Timestamp,
    pub pkcs12: SecretSlice<u8>,
}

/// The error is worded to follow "since" in an Event. It never quotes the input, which contains a private key.
pub fn bundle(pair: &KeyPair) -> Result<Bundle, &'static str> {
    if pair.chain.len().max(pair.expose_key().len()) > MAX_PEM_BYTES {
        return Err("it is over 64 KiB. Leave out what is not the chain");
    }
    let mut chain = pem::parse_many(&pair.chain).unwrap_or_default();
    chain.retain(|block| block.tag() == "CERTIFICATE");
    let parsed: Result<Vec<_>, _> = chain.iter().map(|block| Certificate::from_der(block.contents())).collect();
    let parsed = parsed.map_err(|_| "a certificate in it cannot be read. Have it issued again")?;
    let leaf = parsed.first().ok_or("it has no certificate. Put the chain into tls.crt, in PEM")?;
    let is_weak = |it: &Certificate| {
        let is_root = it.tbs_certificate().issuer() == it.tbs_certificate().subject();
        !is_root && WEAK_SIGNATURES.contains(&it.signature_algorithm().oid)
    };
    if parsed.iter().any(is_weak) {
        return Err("it is signed with MD5 or SHA-1. Have it issued with SHA-256");
    }
    let names = names_in(leaf);
    let key = key_of(leaf, pair.expose_key())?;
    if !(1..=MAX_NAMES).contains(&names.len()) {
        return Err("it names no host, or over 200. Have it issued again");
    }
    let chain = Vec::from_iter(chain.iter().map(pem::Pem::contents));
    let pkcs12 = pkcs12(&chain, &key);
    if pkcs12.len() > MAX_BUNDLE_BYTES {
        return Err("it is over the 14 KiB that Barbican takes. Shorten the chain");
    }
    let expires = Timestamp::UNIX_EPOCH.checked_add(leaf.tbs_certificate().validity().not_after.to_unix_duration());
    Ok(Bundle {
        digest: strong_digest(&json!(chain)),
        names,
        expires: expires.unwrap_or(Timestamp::MAX),
        pkcs12: pkcs12.into(),
    })
}

fn names_in(leaf: &Certificate) -> BTreeSet<String> {
    let content = leaf.tbs_certificate();
    let alternatives = content.get_extension::<SubjectAltName>().ok().flatten().into_iter().flat_map(|(_, it)| it.0);
    let hosts =
        alternatives.filter_map(|it| if let GeneralName::DnsName(host) = it { Some(host.to_string()) } else { None });
    let common = content.subject().common_name().ok().flatten().map(|name| name.value().into_owned());
    hosts.chain(common).map(|name| name.to_ascii_lowercase()).collect()
}

/// Checks that the private key in `text` is supported and belongs to `leaf`, and returns it as PKCS#8.
fn key_of(leaf: &Certificate, text: &[u8]) -> Result<Vec<u8>, &'static str> {
    const UNUSABLE: &str = "its key is not RSA of 2048 to 4096 bits, P-256 or P-384. Make another";
    let blocks = pem::parse_many(text).unwrap_or_default();
    let block = blocks.iter().find(|it| ["PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"].contains(&it.tag()));
    let block = block.ok_or("it has no key. Put one into tls.key, in PEM and with no passphrase")?;
    let der = PrivateKeyDer::try_from(block.contents()).map_err(|_| UNUSABLE)?;
    let key = rustls::crypto::ring::sign::any_supported_type(&der).map_err(|_| UNUSABLE)?;
    let certified = leaf.tbs_certificate().subject_public_key_info();
    if key.public_key().as_deref() != certified.to_der().ok().as_deref() {
        return Err("its key is not that of its first certificate. Put that one first");
    }
    let algorithm = Some(&certified.algorithm).filter(|it| [RSA, ELLIPTIC_CURVE].contains(&it.oid));
    let algorithm = algorithm.and_then(|it| it.to_der().ok()).ok_or(UNUSABLE)?;
    Ok(match der {
        PrivateKeyDer::Pkcs8(_) => block.contents().into(),
        _ => tagged(SEQUENCE, &[&tagged(INTEGER, &[&[0]]), &algorithm, &tagged(OCTETS, &[block.contents()])]),
    })
}

/// Encodes one DER value, whose content is the concatenation of `parts`.
pub(super) fn tagged(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let mut length = Vec::from_iter(content.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0));
    if !(1..0x80).contains(&content.len()) {
        length.insert(0, if content.is_empty() { 0 } else { 0x80 | length.len() as u8 });
    }
    [&[tag][..], &length, &content].concat()
}

pub(super) fn identifier(oid: ObjectIdentifier) -> Vec<u8> {
    tagged(0x06, &[oid.as_bytes()])
}

/// Builds a PKCS#12 file (RFC 7292) without a password, as Octavia requires.
fn pkcs12(chain: &[&[u8]], key: &[u8]) -> Vec<u8> {
    let typed = |kind, value: &[u8]| tagged(SEQUENCE, &[&identifier(kind), &tagged(EXPLICIT, &[value])]);
    let data = |content: &[u8]| typed(DATA, &tagged(OCTETS, &[content]));
    let certificates = chain.iter().flat_map(|it| typed(CERTIFICATE_BAG, &typed(X509, &tagged(OCTETS, &[it]))));
    let bags = tagged(SEQUENCE, &[&Vec::from_iter(certificates), &typed(KEY_BAG, key)]);
    let safe = tagged(SEQUENCE, &[&data(&bags)]);
    // The MAC protects nothing, but OpenSSL before 3.0 requires one. With no password and one iteration, its key is the
    // hash of a block of threes followed by a block of the salt.
    let salt = [0; 8];
    let secret = digest::digest(&digest::SHA256, &[vec![3; 64], salt.repeat(8)].concat());
    let mac = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_ref()), &safe);
    let mac = tagged(SEQUENCE, &[&tagged(SEQUENCE, &[&identifier(SHA_256), &NULL]), &tagged(OCTETS, &[mac.as_ref()])]);
    tagged(SEQUENCE, &[&tagged(INTEGER, &[&[3]]), &data(&safe), &tagged(SEQUENCE, &[&mac, &tagged(OCTETS, &[&salt])])])
}
