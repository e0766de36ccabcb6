//! `kuryr-cni`. It runs for every CNI call, so it has no async runtime and does as little as it can.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::call::VERSIONS;
use super::{Code, DEFAULT_RUN_DIR, Error, LARGEST_CONFIG, LARGEST_MESSAGE, Request, Response, SOCKET_NAME, Verb};

/// Long enough for the daemon to restart unnoticed. Every call can safely be made twice.
const RESTART_PATIENCE: Duration = Duration::from_secs(5);
/// The daemon has shorter deadlines of its own, and the runtime usually does. This is for when neither acts.
const ANSWER_PATIENCE: Duration = Duration::from_secs(600);

pub fn main() -> ExitCode {
    let variable = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let command = variable("CNI_COMMAND");
    if command.is_empty() {
        let (release, versions) = (env!("CARGO_PKG_VERSION"), VERSIONS.join(", "));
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
    let size = input.take(LARGEST_CONFIG as u64 + 1).read_to_end(&mut bytes);
    if size.map_err(|error| Code::Io.because(format!("Cannot read the CNI configuration: {error}")))? > LARGEST_CONFIG {
        return Err(Code::BadConfig.because("The CNI configuration is over 1 MiB"));
    }
    serde_json::from_slice(&bytes)
        .map_err(|error| Code::Decoding.because(format!("The CNI configuration is not JSON: {error}")))
}

fn forward(request: &Request) -> Response {
    let is_status = request.parse()?.verb == Verb::Status;
    let socket = Path::new(request.config["run_dir"].as_str().unwrap_or(DEFAULT_RUN_DIR)).join(SOCKET_NAME);
    let mut first_failure = None;
    loop {
        let error = match exchange(&socket, request) {
            Ok(response) => return response,
            Err(error) => error,
        };
        let final_kinds = [ErrorKind::PermissionDenied, ErrorKind::WouldBlock, ErrorKind::InvalidData];
        let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
        if is_status || final_kinds.contains(&error.kind()) || waited > RESTART_PATIENCE {
            let code = if is_status { Code::Unavailable } else { Code::TryAgain };
            return Err(code.because(format!(
                "kuryr-daemon does not answer on {}: {error}. See `systemctl status kuryr-daemon` on this node",
                socket.display()
            )));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn exchange(socket: &Path, request: &Request) -> io::Result<Response> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(ANSWER_PATIENCE))?;
    let mut line = serde_json::to_vec(request)?;
    line.push(b'\n');
    stream.write_all(&line)?;
    line.clear();
    BufReader::new(stream.take(LARGEST_MESSAGE as u64)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
