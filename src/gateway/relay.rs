//! Streams an upstream's answer to the client: read a window, edit it, write it, and only then
//! read again. That is all the backpressure there is.

use std::future::poll_fn;
use std::pin::pin;

use http::StatusCode;
use tokio::time::Instant;

use super::client::{Client, Interrupt, Part};
use super::downstream::Downstream;
use super::flight::{Flight, Stop};
use crate::limits::budget::MIN_WINDOW;
use crate::upstream::{Event, Reply};
use crate::wire::answer::{Decoder, Format};
use crate::wire::failure::{self, Failure};
use crate::wire::reply::code;
use crate::wire::revision::Era;
use crate::wire::splice::{Kind, Summary};

pub async fn run<D: Downstream>(flight: &mut Flight<'_>, reply: Reply, client: &mut Client<'_, D>) {
    match Decoder::check_length(
        reply.format,
        reply.length,
        flight.source.config.max_response,
    ) {
        Err(failure) => flight.abandon(failure.into(), client),
        Ok(()) => {
            let mut relay = Relay::new(flight, reply);
            loop {
                match relay.stream(client).await {
                    Ok(response) => break relay.respond(&response, client),
                    Err(stop) => {
                        if let Err(stop) = Box::pin(relay.resume(stop, client)).await {
                            break relay.flight.abandon(stop, client);
                        }
                    }
                }
            }
        }
    }
    client.finish(|besides| flight.call.blocked(besides)).await;
}

struct Relay<'a, 'b> {
    flight: &'b mut Flight<'a>,
    decoder: Decoder,
    status: u16,
    /// The declared length of a JSON answer.
    length: Option<u64>,
    /// The start of the current message was thrown away.
    is_dropping: bool,
}

impl<'a, 'b> Relay<'a, 'b> {
    fn new(flight: &'b mut Flight<'a>, reply: Reply) -> Self {
        Self {
            decoder: Decoder::new(reply.format, flight.source.config.max_response),
            flight,
            status: reply.status,
            length: reply.length.filter(|_| reply.format == Format::Json),
            is_dropping: false,
        }
    }

    /// Passes everything on, up to the last part of the response.
    async fn stream<D: Downstream>(&mut self, client: &mut Client<'_, D>) -> Result<Summary, Stop> {
        let mut was_full = self.length.is_some_and(|length| length > MIN_WINDOW as u64);
        loop {
            if let Some(response) = self.take_in(client)? {
                return Ok(response);
            }
            self.pass_on_part(client);

            let (call, mut was_blocked) = (&mut self.flight.call, false);
            let blocked = |besides| {
                was_blocked = true;
                call.blocked(besides);
            };
            client.flush(blocked).await?;
            call.meter.flushed(self.decoder.held());
            call.meter.adapt(was_full, was_blocked);

            // Large answers take turns with everything else on this thread, a window at a time.
            if was_full {
                tokio::task::yield_now().await;
            }
            was_full = self.read(client).await?;
        }
    }

    /// A legacy server may end a stream that has event ids at any time, to be polled for the rest.
    async fn resume<D: Downstream>(
        &mut self,
        stop: Stop,
        client: &mut Client<'_, D>,
    ) -> Result<(), Stop> {
        let is_broken =
            matches!(&stop, Stop::Failed(failure) if failure.kind == failure::Kind::Unavailable);
        let may_resume = is_broken && self.flight.call.era() == Era::Legacy;
        let Some(bookmark) = may_resume.then(|| self.decoder.restart()).flatten() else {
            return Err(stop);
        };
        client.abort_event();
        if client.is_in_message() {
            return Err(stop);
        }
        self.is_dropping = false;
        self.flight.call.meter.flushed(0);
        let deadline = self.flight.deadline(Instant::now());
        Ok(client
            .watch(deadline, pin!(self.flight.call.resume(bookmark)))
            .await??)
    }

    async fn read<D: Downstream>(&mut self, client: &mut Client<'_, D>) -> Result<bool, Stop> {
        loop {
            let now = Instant::now();
            if now >= self.flight.expires_at {
                return Err(Interrupt::Deadline.into());
            }
            let (deadline, call) = (self.flight.deadline(now), &mut self.flight.call);
            match client
                .watch(deadline, poll_fn(|cx| call.poll_read(cx)))
                .await
            {
                // An upstream that weir is not reading is not idle.
                Err(Interrupt::Deadline) if call.meter.is_queued() => {}
                read => return Ok(read??),
            }
        }
    }

    /// Decodes what has been read, and acts on each whole message. Stops at the response.
    fn take_in<D: Downstream>(
        &mut self,
        client: &mut Client<'_, D>,
    ) -> Result<Option<Summary>, Failure> {
        let response = 'body: loop {
            match self.flight.call.next()? {
                None => return Ok(None),
                Some(Event::End) => break self.decoder.finish(&self.flight.rules)?,
                Some(Event::Data(mut chunk)) => {
                    while let Some(message) = self.decoder.feed(&mut chunk, &self.flight.rules)? {
                        match message.kind.is_some_and(Kind::is_response) {
                            true => break 'body message,
                            false => self.pass_on(&message, client),
                        }
                    }
                }
            }
        };
        match self.is_dropping {
            true => Err(Failure::protocol(
                "sent a response that does not start with its result",
            )),
            false => Ok(Some(response)),
        }
    }

    /// Acts on a whole message that is not the response.
    fn pass_on<D: Downstream>(&mut self, message: &Summary, client: &mut Client<'_, D>) {
        let (rest, is_dropping) = (self.decoder.take(), std::mem::take(&mut self.is_dropping));
        match message.kind {
            Some(Kind::Ping | Kind::Request) => self.flight.call.answer_server(message),
            Some(Kind::ListChanged) => self.flight.source.refresh(),
            Some(kind) if !is_dropping && self.is_for_client(kind, client) => {
                client.send(rest, Part::NotificationEnd)
            }
            _ => client.abort_event(),
        }
    }

    /// Sends on what there is of a message that is too long to wait for.
    fn pass_on_part<D: Downstream>(&mut self, client: &mut Client<'_, D>) {
        let is_started = client.is_in_message();
        let long = self
            .length
            .filter(|length| *length > MIN_WINDOW as u64 && !is_started);
        let final_length = long.and_then(|length| self.decoder.relax(length, &self.flight.rules));
        if self.decoder.held()
            < if is_started || self.is_dropping {
                1
            } else {
                MIN_WINDOW
            }
        {
            return;
        }
        let kind = self
            .decoder
            .kind()
            .filter(|kind| !self.is_dropping && self.is_for_client(*kind, client));
        let Some(kind) = kind else {
            self.is_dropping = true;
            return drop(self.decoder.take());
        };

        // An event can still end in an error. With a declared length little is left to go wrong.
        if kind.is_response()
            && client.may_take_json()
            && (self.length.is_some() || !client.takes_events())
        {
            client.start_json(final_length);
        }
        client.send(self.decoder.take(), Part::More);
    }

    fn respond<D: Downstream>(&mut self, response: &Summary, client: &mut Client<'_, D>) {
        let flight = &mut self.flight;
        flight.call.succeed();
        if self.status >= 400 {
            // The tool's schema may have changed, or the server's era.
            flight.source.refresh();
        }
        let status = match (flight.client_era, flight.call.era(), response.code) {
            (Era::Modern, _, Some(code::METHOD_NOT_FOUND)) => StatusCode::NOT_FOUND,
            (Era::Modern, Era::Modern, Some(_)) if self.status >= 400 => {
                StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_REQUEST)
            }
            _ => StatusCode::OK,
        };
        match client.is_in_message() {
            true => client.send(self.decoder.take(), Part::ResponseEnd),
            false => client.respond(status, self.decoder.take()),
        }
    }

    fn is_for_client<D: Downstream>(&self, kind: Kind, client: &Client<'_, D>) -> bool {
        match kind {
            Kind::Result | Kind::Error => true,
            Kind::Notification => client.takes_events(),
            // A modern client may only get the logs that it asked for, of which a legacy server knows nothing.
            Kind::Log => client.takes_events() && self.flight.client_era == self.flight.call.era(),
            Kind::Ping | Kind::Request | Kind::ListChanged | Kind::SessionNotice => false,
        }
    }
}
