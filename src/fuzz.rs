//! The targets of `make fuzz`. Each runs a parser of external input, and the code that uses the parsed result.

use serde_json::{Value, json};
use tokio_util::bytes::BytesMut;
use tokio_util::codec::Decoder;

use crate::api::attachment::Attachment;
use crate::api::kuryr_port::KuryrPort;
use crate::api::wiring::wiring;
use crate::cni::{Request, Verb, result};
use crate::datapath::ovsdb::{Framing, Switch};

/// A target returns whether the input was accepted, and panics if it finds a bug.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 4] = [("ini", ini), ("cni", cni), ("ovsdb", ovsdb), ("vif", vif)];

fn ini(bytes: &[u8]) -> bool {
    crate::config::problems_in(bytes).iter().map(ToString::to_string).count() == 0
}

fn cni(bytes: &[u8]) -> bool {
    let requests = serde_json::from_slice::<Request>(bytes).into_iter().chain(Request::from_old_shim("ADD", bytes));
    let calls = Vec::from_iter(requests.filter_map(|request| request.parse().ok()));
    let attached = serde_json::from_str::<Attachment>(include_str!("../tests/fixtures/attachment.json"));
    for (call, attachment @ Attachment { wiring, .. }) in calls.iter().zip(attached.iter().cycle()) {
        if let Verb::Add(sandbox, pod) = &call.verb {
            assert!(!sandbox.key.interface.contains('/') && !pod.key.name.contains(['/', '?']));
            assert!(result::render(call, std::slice::from_ref(attachment))["ips"].is_array());
        }
        let _ = result::expected(call.previous_result.as_ref(), wiring.clone());
    }
    !calls.is_empty()
}

fn ovsdb(bytes: &[u8]) -> bool {
    let mut framing = Framing::default();
    let mut buffer = BytesMut::from(bytes);
    let mut switch = Switch::default();
    while let Ok(Some(message)) = framing.decode(&mut buffer) {
        switch.apply(&message["result"]);
        switch.apply(&message["params"][1]);
    }
    switch != Switch::default()
}

fn vif(bytes: &[u8]) -> bool {
    let Ok(kuryr_port) = serde_json::from_slice::<KuryrPort>(bytes) else { return false };
    let again = serde_json::from_value::<KuryrPort>(json!(kuryr_port)).ok();
    assert_eq!(again.as_ref().map(KuryrPort::primary_vif), Some(kuryr_port.primary_vif()));
    let plugged = kuryr_port.readable_vifs().map(|(_, vif)| (wiring(vif, None).port.tap_name(), vif.to_os_vif()));
    let plugged: Vec<(String, Value)> = plugged.collect();
    assert!(plugged.iter().all(|(tap, _)| tap.len() < 16 && !tap.contains('/')));
    !plugged.is_empty()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_seed_is_accepted_and_noise_is_not() {
        for (name, target) in super::TARGETS {
            let seeds = std::fs::read_dir(format!("{}/tests/fuzz/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let verdicts = Vec::from_iter(seeds.map(|seed| target(&std::fs::read(seed.unwrap().path()).unwrap())));
            assert!(!verdicts.is_empty() && !verdicts.contains(&false) && !target(b"[\xff"), "{name}: {verdicts:?}");
        }
    }
}
