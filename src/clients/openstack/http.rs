//! The HTTP client for OpenStack. It puts a timeout on every call and a size limit on every reply.

use std::io::ErrorKind;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use reqwest::header::HeaderMap;
use reqwest::{Client, Request, RequestBuilder, Response};
use serde::de::DeserializeOwned;

use super::pauses::Pauses;
use super::{Error, Refusal, tls};
use crate::config::{Cloud, Place, Problem};
use crate::runtime::{Handler, Transport, is_untrusted_certificate, root_cause};

/// A page of 500 ports is well under 1 MiB.
const LARGEST_REPLY_MIB: usize = 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Http {
    pub client: Client,
    transport: Transport,
    timeout: Duration,
    ca_option: Place,
    pauses: Pauses,
}

pub struct Reply {
    service: &'static str,
    pub headers: HeaderMap,
    body: Vec<u8>,
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.body).map_err(|error| self.unusable(error))
    }

    /// Returns the id that identifies the call in the service's own log.
    pub fn request_id(&self) -> Option<&str> {
        self.headers.get("x-openstack-request-id")?.to_str().ok()
    }

    pub fn unusable(&self, cause: impl ToString) -> Error {
        Error::NoAnswer { service: self.service, cause: cause.to_string() }
    }
}

impl Http {
    pub fn new(cloud: &Cloud, transport: Transport) -> Result<Self, Problem> {
        let builder = Client::builder()
            .user_agent(concat!("kuryr/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT.min(cloud.timeout))
            .timeout(cloud.timeout)
            // Apache closes an idle connection after 5 s, possibly just as we send a request on it. So we close it
            // sooner.
            .pool_idle_timeout(Duration::from_secs(4))
            // A redirect would carry the token, or the password, to wherever it points.
            .redirect(reqwest::redirect::Policy::none())
            .use_preconfigured_tls(tls::client_config(cloud)?);
        let ca_option = cloud.ca_file.place.clone();
        let client = builder.build().map_err(|error| tls::cannot_set_up(&ca_option, &error))?;
        Ok(Self { client, transport, timeout: cloud.timeout, ca_option, pauses: Pauses::default() })
    }

    /// Any status but 2xx is an error.
    pub async fn send(&self, service: &'static str, request: RequestBuilder) -> Result<Reply, Error> {
        let failed = |error| self.explain(service, &error);
        self.pauses.wait_for(service).await;
        let mut response = match &self.transport {
            Transport::Network => request.send().await.map_err(failed)?,
            Transport::InProcess(handler) => self.send_to(handler, service, request.build().map_err(failed)?).await?,
        };
        self.pauses.record(service, response.status(), response.headers());
        let mut reply = Reply { service, headers: response.headers().clone(), body: Vec::new() };
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if reply.body.len() + chunk.len() > LARGEST_REPLY_MIB << 20 {
                return Err(reply.unusable(format!("the reply is over {LARGEST_REPLY_MIB} MiB")));
            }
            reply.body.extend_from_slice(&chunk);
        }
        if response.status().is_success() {
            return Ok(reply);
        }
        Err(Refusal::new(service, response.status(), reply.request_id().map(Into::into), &reply.body).into())
    }

    async fn send_to(&self, handler: &Handler, service: &'static str, request: Request) -> Result<Response, Error> {
        let address = request.url().origin().ascii_serialization();
        let no_answer = |cause: String| Error::NoAnswer { service, cause };
        let request = http::Request::try_from(request).map_err(|error| self.explain(service, &error))?;
        let answer = tokio::time::timeout(self.timeout, handler(request.map(Body::new))).await;
        let response = answer.map_err(|_| self.timed_out(service))?.map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => Error::Unreachable { service, address, cause: error.to_string() },
            _ => no_answer(error.to_string()),
        })?;
        let (head, body) = response.into_parts();
        let body = to_bytes(body, usize::MAX).await.map_err(|error| no_answer(error.to_string()))?;
        Ok(http::Response::from_parts(head, body).into())
    }

    fn timed_out(&self, service: &'static str) -> Error {
        Error::NoAnswer { service, cause: format!("timed out after {} s", self.timeout.as_secs()) }
    }

    fn explain(&self, service: &'static str, error: &reqwest::Error) -> Error {
        // Only the origin is shown, because a URL can hold a password.
        let address = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
        let cause = root_cause(error);
        if is_untrusted_certificate(&cause) {
            let cause =
                format!("the certificate of {service} at {address} is not signed by an authority that we trust");
            self.ca_option
                .problem(
                    cause,
                    "Name the file that holds the cloud's CA certificate, or the server's own if that is self-signed",
                )
                .into()
        } else if error.is_connect() {
            let speaks_no_tls = cause.contains("handshake eof") || cause.contains("corrupt message");
            let cause =
                if speaks_no_tls { format!("{cause}. Perhaps the URL should begin with http://") } else { cause };
            Error::Unreachable { service, address, cause }
        } else if error.is_timeout() {
            self.timed_out(service)
        } else {
            Error::NoAnswer { service, cause }
        }
    }
}
