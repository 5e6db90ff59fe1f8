// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";

/// @title Orders the rounds of one federation
/// @notice Calls are authorized by signatures, never by the sender: anyone may relay a roster or a
/// certificate, so stored ones can be resubmitted to a chain that loses its last blocks.
contract Registry is EIP712 {
    struct Head {
        uint32 epoch;
        uint64 round;
        string parent;
        string manifest;
        string model;
        address leader;
    }

    uint256 private constant MAX_GATEWAYS = 64;
    uint256 private constant SIGNATURE_BYTES = 65;
    uint256 private constant CID_BYTES = 59;
    uint256 private constant ADDRESS_BYTES = 20;
    uint256 private constant HANDOVER_BYTES = ADDRESS_BYTES + SIGNATURE_BYTES;
    uint256 private constant MAX_HANDOVERS = 32;
    bytes32 private constant HANDOVER_TYPE = keccak256("Handover(uint8 position,address owner)");
    bytes32 private constant ROSTER_TYPE =
        keccak256("Roster(uint32 epoch,uint8 quorum,address[] gateways,bytes succession)");
    bytes32 private constant COMMIT_TYPE =
        keccak256("Commit(uint32 epoch,uint64 round,string parent,string manifest,string model,address leader)");

    address private immutable _firstOwner;
    uint256 private immutable _firstBlock;

    // These five share one slot, so a commit writes two slots in all.
    uint32 private _epoch;
    uint8 private _quorum;
    uint64 private _rounds;
    uint64 private _headBlock;
    uint64 private _rosterBlock;
    /// The hash of the CID that the next round must name as its parent.
    bytes32 private _parent = keccak256("");
    /// A gateway is on the roster while this equals the epoch, so a new roster needs no deletions.
    mapping(address gateway => uint32 epoch) private _lastEpoch;

    address private _owner;
    uint96 private _successionBytes;
    /// The hash of the handovers so far, with which every later roster's succession must begin.
    bytes32 private _succession = keccak256("");

    event RosterChanged(uint32 indexed epoch, uint8 quorum, address[] gateways, bytes signature, bytes succession);
    event RoundCommitted(
        uint64 indexed round,
        uint32 epoch,
        string parent,
        string manifest,
        string model,
        address leader,
        bytes signatures
    );

    error NoRoster();
    error WrongEpoch(uint32 expected, uint32 given);
    error WrongRound(uint64 expected, uint64 given);
    error WrongParent();
    error NoGenesis();
    error MalformedCid();
    error MalformedSignatures();
    error MalformedSuccession();
    error WrongSuccession();
    error NotOwner(address signer);
    error NotGateway(address account);
    error TooFewSignatures(uint256 quorum, uint256 given);
    error RepeatedOrUnorderedSigner(address signer);
    error InvalidQuorum(uint256 quorum, uint256 gateways);
    error InvalidGateway(address gateway);

    constructor() EIP712("Block-HFL", "1") {
        _firstOwner = msg.sender;
        _owner = msg.sender;
        _firstBlock = block.number;
    }

    /// @notice Open the next epoch with a roster that the owner signed.
    /// @param succession Every handover since the first owner: the new owner's address, then the signature
    /// of the previous owner. New handovers take effect first, so the last owner signs the roster.
    function setRoster(
        uint32 epoch,
        uint8 quorum,
        address[] calldata gateways,
        bytes calldata signature,
        bytes calldata succession
    ) external {
        if (epoch != _epoch + 1) revert WrongEpoch(_epoch + 1, epoch);
        uint256 count = gateways.length;
        if (count > MAX_GATEWAYS || quorum > count || quorum <= count / 2) revert InvalidQuorum(quorum, count);
        _applyHandovers(succession);
        bytes32 members = keccak256(abi.encodePacked(gateways));
        _checkOwner(_hashTypedDataV4(keccak256(abi.encode(ROSTER_TYPE, epoch, quorum, members, _succession))), signature);

        for (uint256 i = 0; i < count; ++i) {
            address gateway = gateways[i];
            if (gateway == _owner || _lastEpoch[gateway] == epoch) revert InvalidGateway(gateway);
            _lastEpoch[gateway] = epoch;
        }
        (_epoch, _quorum, _rosterBlock) = (epoch, quorum, uint64(block.number));
        emit RosterChanged(epoch, quorum, gateways, signature, succession);
    }

    /// @notice Commit the next round. A head whose leader is the owner is published, and needs the owner's
    /// signature alone; any other needs a quorum.
    /// @param signatures 65 bytes each, in ascending order of their signers' addresses.
    /// @dev One copy of the head in memory costs less gas than reading its strings from calldata.
    function commit(Head memory head, bytes calldata signatures) external {
        _checkNextHead(head);
        bytes32 digest = _computeDigest(head);
        // The owner is never a gateway. Testing for a gateway first saves a read of the owner's slot.
        if (_lastEpoch[head.leader] == _epoch) {
            if (head.round == 0) revert NoGenesis();
            _checkQuorum(digest, signatures);
        } else {
            if (head.leader != _owner) revert NotGateway(head.leader);
            _checkOwner(digest, signatures);
        }
        (_rounds, _headBlock) = (head.round + 1, uint64(block.number));
        _parent = keccak256(bytes(head.manifest));
        emit RoundCommitted(head.round, head.epoch, head.parent, head.manifest, head.model, head.leader, signatures);
    }

    /// @notice Return the first owner, the epoch, the round count, and the block numbers of the events.
    function state()
        external
        view
        returns (address founder, uint32 epoch, uint64 rounds, uint256 firstBlock, uint64 rosterBlock, uint64 headBlock)
    {
        return (_firstOwner, _epoch, _rounds, _firstBlock, _rosterBlock, _headBlock);
    }

    function _applyHandovers(bytes calldata succession) private {
        uint256 length = succession.length;
        if (length % HANDOVER_BYTES != 0 || length > MAX_HANDOVERS * HANDOVER_BYTES) revert MalformedSuccession();
        uint256 knownBytes = _successionBytes;
        if (length < knownBytes || keccak256(succession[:knownBytes]) != _succession) revert WrongSuccession();
        for (uint256 start = knownBytes; start < length; start += HANDOVER_BYTES) {
            address nextOwner = address(bytes20(succession[start:start + ADDRESS_BYTES]));
            bytes32 handover = keccak256(abi.encode(HANDOVER_TYPE, start / HANDOVER_BYTES + 1, nextOwner));
            _checkOwner(_hashTypedDataV4(handover), succession[start + ADDRESS_BYTES:start + HANDOVER_BYTES]);
            _owner = nextOwner;
        }
        (_successionBytes, _succession) = (uint96(length), keccak256(succession));
    }

    function _checkNextHead(Head memory head) private view {
        if (_epoch == 0) revert NoRoster();
        if (head.epoch != _epoch) revert WrongEpoch(_epoch, head.epoch);
        if (head.round != _rounds) revert WrongRound(_rounds, head.round);
        if (keccak256(bytes(head.parent)) != _parent) revert WrongParent();
        if (bytes(head.manifest).length != CID_BYTES || bytes(head.model).length != CID_BYTES) revert MalformedCid();
    }

    function _checkQuorum(bytes32 digest, bytes calldata signatures) private view {
        if (signatures.length % SIGNATURE_BYTES != 0) revert MalformedSignatures();
        uint256 count = signatures.length / SIGNATURE_BYTES;
        if (count < _quorum) revert TooFewSignatures(_quorum, count);
        address previous = address(0);
        for (uint256 start = 0; start < signatures.length; start += SIGNATURE_BYTES) {
            address signer = ECDSA.recover(digest, signatures[start:start + SIGNATURE_BYTES]);
            if (_lastEpoch[signer] != _epoch) revert NotGateway(signer);
            if (signer <= previous) revert RepeatedOrUnorderedSigner(signer);
            previous = signer;
        }
    }

    function _checkOwner(bytes32 digest, bytes calldata signature) private view {
        address signer = ECDSA.recover(digest, signature);
        if (signer != _owner) revert NotOwner(signer);
    }

    function _computeDigest(Head memory head) private view returns (bytes32) {
        bytes32 parent = keccak256(bytes(head.parent));
        bytes32 manifest = keccak256(bytes(head.manifest));
        bytes32 model = keccak256(bytes(head.model));
        return _hashTypedDataV4(
            keccak256(abi.encode(COMMIT_TYPE, head.epoch, head.round, parent, manifest, model, head.leader))
        );
    }
}
