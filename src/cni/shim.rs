//! `kuryr-cni`, which forwards a CNI call to the daemon. It starts once for every call, so it has no async runtime and
//! does as little as it can.

use std::io;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::call::VERSIONS;
use super::{
    Code, DEFAULT_RUN_DIR, Error, HEARTBEAT_NAME, MAX_CONFIG_SIZE, MAX_MESSAGE_SIZE, Request, Response, SOCKET_NAME,
    Verb,
};

/// How long a call is retried, so that a restart of the daemon goes unnoticed. Every call is safe to repeat.
const RESTART_TIMEOUT: Duration = Duration::from_secs(5);
/// This is a last resort. The daemon has shorter timeouts of its own, and so do most container runtimes.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// This is short, because kubelet waits for STATUS whenever it asks the container runtime for its state.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// One failed STATUS makes the node NotReady. So STATUS fails only once the daemon has been unable to serve for this
/// long, which is more than a restart or an upgrade takes.
const STATUS_GRACE_PERIOD: Duration = Duration::from_secs(60);

pub fn main() -> ExitCode {
    let variable = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let command = variable("CNI_COMMAND");
    if command.is_empty() {
        let release = env!("CARGO_PKG_VERSION");
        let versions = VERSIONS.join(", ");
        let _ = writeln!(io::stderr(), "kuryr-cni {release}, a plugin that a container runtime calls. CNI {versions}.");
        return ExitCode::SUCCESS;
    }
    let config = read_config(io::stdin());
    let asked = config.as_ref().ok().and_then(|config| config["cniVersion"].as_str());
    let version = asked.unwrap_or(VERSIONS[VERSIONS.len() - 1]).to_owned();
    let response = if command == "VERSION" {
        Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS})))
    } else {
        config.and_then(|config| {
            forward(&Request {
                command,
                container_id: variable("CNI_CONTAINERID"),
                netns: variable("CNI_NETNS"),
                interface: variable("CNI_IFNAME"),
                args: variable("CNI_ARGS"),
                config,
            })
        })
    };
    let (output, exit) = match response {
        Ok(result) => (result, ExitCode::SUCCESS),
        Err(Error { code, msg }) => (Some(json!({"cniVersion": version, "code": code, "msg": msg})), ExitCode::FAILURE),
    };
    match output.map(|output| writeln!(io::stdout(), "{output}")) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => exit,
    }
}

fn read_config(input: impl Read) -> Result<Value, Error> {
    let mut bytes = Vec::new();
    let size = input.take(MAX_CONFIG_SIZE as u64 + 1).read_to_end(&mut bytes);
    if size.map_err(|error| Code::Io.because(format!("Cannot read the CNI configuration: {error}")))? > MAX_CONFIG_SIZE
    {
        return Err(Code::BadConfig.because("The CNI configuration is over 1 MiB"));
    }
    serde_json::from_slice(&bytes)
        .map_err(|error| Code::Decoding.because(format!("The CNI configuration is not JSON: {error}")))
}

fn forward(request: &Request) -> Response {
    let run_dir = Path::new(request.config["run_dir"].as_str().unwrap_or(DEFAULT_RUN_DIR));
    match request.parse()?.verb {
        Verb::Status => status(run_dir, request),
        _ => call(&run_dir.join(SOCKET_NAME), request),
    }
}

fn status(run_dir: &Path, request: &Request) -> Response {
    let socket = run_dir.join(SOCKET_NAME);
    let response = exchange(&socket, request, STATUS_TIMEOUT)
        .unwrap_or_else(|error| Err(Code::Unavailable.because(no_answer(&socket, &error))));
    response.or_else(|error| if has_recent_heartbeat(run_dir) { Ok(None) } else { Err(error) })
}

fn has_recent_heartbeat(run_dir: &Path) -> bool {
    let last = run_dir.join(HEARTBEAT_NAME).metadata().and_then(|file| file.modified());
    // The heartbeat lies in the future if the clock has been set back.
    last.is_ok_and(|last| last.elapsed().unwrap_or_else(|ahead| ahead.duration()) < STATUS_GRACE_PERIOD)
}

fn call(socket: &Path, request: &Request) -> Response {
    let mut first_failure = None;
    loop {
        let error = match exchange(socket, request, ANSWER_TIMEOUT) {
            Ok(response) => return response,
            Err(error) => error,
        };
        let final_kinds = [ErrorKind::PermissionDenied, ErrorKind::WouldBlock, ErrorKind::InvalidData];
        #[expect(clippy::disallowed_methods, reason = "the shim has no async runtime")]
        let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
        if final_kinds.contains(&error.kind()) || waited > RESTART_TIMEOUT {
            return Err(Code::TryAgain.because(no_answer(socket, &error)));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn no_answer(socket: &Path, error: &io::Error) -> String {
    let socket = socket.display();
    format!("kuryr-daemon does not answer on {socket}: {error}. See `systemctl status kuryr-daemon` on this node")
}

fn exchange(socket: &Path, request: &Request, read_timeout: Duration) -> io::Result<Response> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(read_timeout))?;
    let mut line = serde_json::to_vec(request)?;
    line.push(b'\n');
    stream.write_all(&line)?;
    line.clear();
    BufReader::new(stream.take(MAX_MESSAGE_SIZE as u64)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn status_fails_only_once_the_daemon_has_been_away_for_a_while() {
        let run_dir = tempfile::tempdir().unwrap();
        let config = json!({"cniVersion": "1.1.0", "run_dir": run_dir.path()});
        let request = Request { command: "STATUS".into(), config, ..Request::default() };
        let status = || forward(&request).map_err(|error| error.code);
        assert_eq!(status(), Err(50));
        let heartbeat = File::create(run_dir.path().join(HEARTBEAT_NAME)).unwrap();
        assert_eq!(status(), Ok(None));
        for stale in [SystemTime::now() - 2 * STATUS_GRACE_PERIOD, SystemTime::now() + 10 * STATUS_GRACE_PERIOD] {
            heartbeat.set_modified(stale).unwrap();
            assert_eq!(status(), Err(50));
        }
    }
}
