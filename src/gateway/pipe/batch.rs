//! The batches of 2025-03-26. Each element is checked and answered as a request of its own.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;

use super::{Origin, Pass};
use crate::gateway::admission::{Admitted, Entry};
use crate::gateway::client::Client;
use crate::gateway::downstream::{Downstream, Part};
use crate::gateway::peer::Peer;
use crate::gateway::refusal::Refusal;
use crate::gateway::sequel::Sequel;
use crate::gateway::{Gateway, Snapshot};
use crate::wire::envelope;
use crate::wire::json;
use crate::wire::revision::Revision;

pub struct Batch {
    pass: Pass,
    messages: Vec<Bytes>,
}

#[cold]
pub fn open(
    snapshot: &Snapshot,
    entry: Entry<'_>,
    admitted: &Admitted<'_>,
    body: &Bytes,
) -> Result<Sequel, Refusal> {
    let head = entry.head().ok_or(envelope::Error::Batch)?;
    admitted.check_session()?;
    let revision = match head.version {
        Some(version) => Revision::parse(version).or(Some(Revision::MODERN)),
        None => admitted.session.map(|session| session.revision),
    };
    Ok(Sequel::Batch(Batch {
        pass: Pass::new(snapshot, entry, &Peer::legacy(admitted), Origin::Batch),
        messages: split(body, revision)?,
    }))
}

/// `revision` is absent if the client has not said.
pub fn split(body: &Bytes, revision: Option<Revision>) -> Result<Vec<Bytes>, Refusal> {
    if revision > Some(Revision::V2025_03_26) {
        return Err(envelope::Error::Batch.into());
    }
    let elements = json::first_elements(str::from_utf8(body).unwrap_or_default(), MAX_BATCH + 1);
    if !(1..=MAX_BATCH).contains(&elements.len()) {
        return Err(Refusal::invalid("A batch must have from 1 to 256 messages"));
    }
    Ok((elements.iter().map(|text| body.slice_ref(text.as_bytes()))).collect())
}

impl Batch {
    /// Sends each message as it comes: in an event if the client takes those, else in an array.
    pub async fn run<D: Downstream>(self, gateway: &Arc<Gateway>, client: &mut Client<'_, D>) {
        let (inlet, mut outlet) = super::new(false);
        for message in self.messages {
            tokio::spawn(
                inlet
                    .open()
                    .serve(gateway, self.pass.clone(), Some(message)),
            );
        }
        drop(inlet);
        loop {
            let next = client.wait(pin!(outlet.next())).await;
            let mut parcel = match next {
                Ok(Some(parcel)) => parcel,
                Ok(None) if client.is_in_message() => {
                    return client.send("]".into(), Part::ResponseEnd);
                }
                Ok(None) => return client.end(),
                Err(_) => return,
            };
            for message in parcel.messages() {
                if client.takes_events() {
                    client.send(message, Part::AsideEnd);
                    continue;
                }
                let separator = if client.is_in_message() { "," } else { "[" };
                if separator == "[" {
                    client.start_json(None);
                }
                client.send(separator.into(), Part::More);
                client.send(message, Part::More);
            }
            if client.flush(|_| {}).await.is_err() {
                return;
            }
        }
    }
}

const MAX_BATCH: usize = 256;
