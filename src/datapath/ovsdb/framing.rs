//! Splits OVSDB's stream into JSON-RPC messages. There is no delimiter, so a message ends where its braces close.

use std::io;

use serde_json::Value;
use tokio_util::bytes::BytesMut;
use tokio_util::codec::Decoder;

/// The first reply holds every interface of the node, at about 600 bytes each.
const LARGEST_MESSAGE: usize = 64 << 20;

/// The decoder remembers how far it has scanned, so that a message that arrives in many pieces is scanned only once.
#[derive(Default)]
pub struct Framing {
    scanned: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Decoder for Framing {
    type Item = Value;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Value>> {
        while let Some(&byte) = buffer.get(self.scanned) {
            self.scanned += 1;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'{' if !self.in_string => self.depth += 1,
                _ if self.depth == 0 && !byte.is_ascii_whitespace() => return Err(io::Error::other("it is not OVSDB")),
                b'\\' if self.in_string => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'}' if !self.in_string => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        let message = buffer.split_to(std::mem::take(&mut self.scanned));
                        return Ok(Some(serde_json::from_slice(&message)?));
                    }
                }
                _ => {}
            }
        }
        if buffer.len() > LARGEST_MESSAGE { Err(io::Error::other("a message is over 64 MiB")) } else { Ok(None) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing;

    #[test]
    fn another_protocol_is_refused_at_its_first_byte() {
        assert!(Framing::default().decode(&mut BytesMut::from("HTTP/1.1 400")).is_err());
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn messages_come_out_whole_however_they_are_cut(
            payloads in prop::collection::vec(testing::any_json(), 1..4),
            piece in 1..40usize,
        ) {
            let sent: Vec<_> = payloads.into_iter().map(|payload| json!({"params": payload})).collect();
            let stream = sent.iter().map(Value::to_string).collect::<Vec<_>>().join("\n");
            let mut framing = Framing::default();
            let mut buffer = BytesMut::new();
            let mut received = Vec::new();
            for piece in stream.as_bytes().chunks(piece) {
                buffer.extend_from_slice(piece);
                while let Some(message) = framing.decode(&mut buffer).unwrap() {
                    received.push(message);
                }
            }
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn noise_yields_objects_or_an_error(noise in r#"[{}"\\ a:1]{0,24}"#) {
            if let Ok(Some(message)) = Framing::default().decode(&mut BytesMut::from(noise.as_str())) {
                prop_assert!(message.is_object());
            }
        }
    }
}
